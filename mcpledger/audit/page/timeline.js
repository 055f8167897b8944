
// The page: its items, the filter, the list and the details. Text from the log only ever becomes text nodes.

const TONES = {
  connected: "up", pending: "starting", reconnecting: "warning", "needs-auth": "person",
  "needs-approval": "person", failed: "fault", invalid: "fault", "policy-rejected": "fault",
  running: "host",
};
const LEVELS = { warning: 1, person: 1, fault: 2 };
const CALL_TONES = { answered: "call", open: "starting", error: "warning", denied: "warning" };
const OUTCOMES = {
  error: "The server answered with an error.",
  denied: "A gate refused it. It was not sent.",
  "not-sent": "There was no connection. It did not run.",
  refused: "The server turned it away. It did not run.",
  unknown: "It left, and no answer came. It may have run.",
  open: "It had not ended when this page was made.",
};
const ROWS_MAX = 200;
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const printable = (text) =>
  text.replaceAll("\r\n", "\n").replace(UNPRINTABLE, (found) => `\\u${pad(found.charCodeAt(0).toString(16), 4)}`);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const data = JSON.parse(byId("data").textContent);
const texts = data.texts.map(printable);
const byStart = (a, b) => a.start - b.start || a.seq - b.seq;
const lanes = data.lanes.map(laneOf);
const everything = lanes.flatMap((lane) => lane.items).sort(byStart);
const axis = new Axis(everything);
let listed = [], chosen = null, chosenInList = null, isDrawDue = false, listTimer = 0;

function laneOf(source) {
  const lane = { name: printable(source.server) || "host", canvas: element("canvas", "") };
  const item = (kind, start, length, seq, run, tone, title, text, more) => ({
    lane, kind, start, end: start + length, from: NaN, to: NaN, seq, run: texts[run], tone,
    level: LEVELS[tone] ?? 0, title: texts[title], text, more, matches: true, words: "",
  });
  lane.items = [
    ...source.spans.map(([start, length, run, state, reason]) =>
      item("span", start, length, 0, run, TONES[texts[state]] ?? "off", state, texts[reason], null)),
    ...source.calls.map(([start, length, seq, run, outcome, tool, reason, by]) =>
      item("call", start, length, seq, run, CALL_TONES[texts[outcome]] ?? "fault", tool, texts[reason],
        { outcome: texts[outcome], by: texts[by] })),
    ...source.marks.map(([start, , seq, level, run, type, summary, details]) =>
      item("mark", start, 0, seq, run, ["off", "warning", "fault"][level], type, texts[summary], details)),
  ].sort(byStart);
  const notes = [printable(source.host), source.beside && "parallel run"];
  const about = notes.filter(Boolean).join(", ") || (source.calls.length ? counted(source.calls.length, "call") : "");
  const label = element("div", "label", element(source.server ? "b" : "span", "", lane.name), element("span", "faint", about));
  label.title = `${lane.name} ${about}`;
  lane.row = element("div", "lane", label, lane.canvas);
  return lane;
}

function summaryOf(item) {
  if (item.kind !== "call") return item.text;
  return `${item.more.outcome}, ${lengthOf(item.end - item.start)}${item.text && `: ${item.text}`}`;
}

function rowOf(item, withServer) {
  const row = element("button", "row",
    element("span", "faint", clockOf(item.start)),
    ...(withServer ? [element("span", "", item.lane.name)] : []),
    element("span", "", element("i", `dot ${item.tone}`), item.title),
    element("span", "faint", summaryOf(item)));
  row.item = item;
  row.onclick = () => choose(item);
  return row;
}

function applyFilter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const onlyProblems = byId("problems").checked;
  const holds = (item) => {
    if (onlyProblems && !item.level) return false;
    if (!words.length) return true;
    item.words ||= `${item.lane.name} ${item.title} ${item.more?.outcome ?? ""} ${item.text} ${item.run}`.toLowerCase();
    return words.every((word) => item.words.includes(word));
  };
  for (const lane of lanes) {
    for (const item of lane.items) item.matches = holds(item);
    lane.shown = lane.items.filter((item) => item.matches || item.kind === "span");
    lane.layers = [0, 1, 2].flatMap((level) =>
      ["span", "call", "mark"].map((kind) => lane.shown.filter((item) => item.level === level && item.kind === kind)));
    lane.row.hidden = !lane.items.some((item) => item.matches);
  }
  listed = everything.filter((item) => item.matches && item.kind !== "span");
  draw();
  showList();
}

function draw() {
  const frame = byId("scroller").getBoundingClientRect();
  axis.layOut(byId("axis").clientWidth);
  byId("day").textContent = dayOf(axis.timeAt(axis.from));
  const inSight = lanes.filter((lane) => {
    const box = lane.row.getBoundingClientRect();
    return box.height && box.bottom >= frame.top && box.top <= frame.bottom;
  });
  drawAxis(byId("axis"), axis);
  for (const lane of inSight) drawLane(lane, axis, chosen);
}

function viewChanged() {
  if (!isDrawDue) requestAnimationFrame(() => { isDrawDue = false; draw(); });
  isDrawDue = true;
  clearTimeout(listTimer);
  listTimer = setTimeout(showList, 80);
}

function showList() {
  const inView = listed.filter((item) => item.to >= axis.from && item.from <= axis.from + axis.width);
  const first = Math.max(0, Math.min(inView.indexOf(chosenInList) - ROWS_MAX / 2, inView.length - ROWS_MAX));
  const rows = inView.slice(first, first + ROWS_MAX).map((item) => rowOf(item, true));
  const part = rows.length < inView.length ? ` (${ROWS_MAX} listed; zoom in or filter for the rest)` : "";
  byId("count").replaceChildren(`${inView.length.toLocaleString("en")} in view`, element("span", "faint", part));
  byId("list").replaceChildren(...(rows.length ? rows : [element("p", "faint", "Nothing here matches.")]));
  const current = markChosenRow();
  if (current) byId("list").scrollTop = current.offsetTop - byId("list").offsetTop - byId("list").clientHeight / 2;
}

function markChosenRow() {
  const rows = [...byId("list").children];
  for (const row of rows) row.ariaCurrent = row.item === chosenInList ? "true" : null;
  return rows.find((row) => row.item === chosenInList);
}

function choose(item) {
  const isListed = byId("list").contains(document.activeElement) && document.activeElement.item === item;
  [chosen, chosenInList] = [item, eventOf(item) ?? item];
  if (item.to < axis.from || item.from > axis.from + axis.width) axis.show(item.from - axis.width / 2, axis.width);
  item.lane.row.scrollIntoView({ block: "nearest" });
  showDetail(item);
  draw();
  if (isListed) markChosenRow();
  else showList();
}

// A state is explained by the event that began it, which holds the exit code and stderr.
function eventOf(item) {
  const isCause = (other) => other.kind === "mark" && other.start === item.start && other.title === item.title;
  return item.kind === "span" ? item.lane.items.findLast(isCause) : item.kind === "mark" ? item : null;
}

function showDetail(item) {
  const event = eventOf(item);
  const facts = {
    time: `${dayOf(item.start)} ${clockOf(item.start)}`,
    [item.kind === "call" ? "took" : "lasted"]: item.kind === "mark" ? "" : lengthOf(item.end - item.start),
    ...(item.kind === "call" && { outcome: OUTCOMES[item.more.outcome] ?? "answered", "decided by": item.more.by }),
    ...(event && JSON.parse(data.texts[event.more])),
    record: `${(event ?? item).seq ? `${(event ?? item).seq} of ` : ""}run ${item.run}`,
  };
  const terms = Object.entries(facts).filter(([, value]) => value)
    .flatMap(([name, value]) => [element("dt", "", printable(name)), element("dd", "", printable(value).trim())]);
  const until = item.kind === "call" ? item.end : item.start;
  const isNotable = (other) => other.kind === "mark" || (other.kind === "call" && other.level);
  const before = item.lane.items
    .filter((other) => isNotable(other) && other.run === item.run && other !== item && other !== event)
    .filter((other) => other.start < until || (other.start === until && other.seq <= (event?.seq ?? Infinity)))
    .slice(-5).reverse();
  byId("detail").replaceChildren(
    element("h2", "", element("i", `dot ${item.tone}`), `${item.lane.name}: ${item.title}`),
    ...(item.text ? [element("p", "cause", item.text.trim())] : []),
    element("dl", "", ...terms),
    ...(before.length ? [element("h3", "", "Before it, latest first")] : []),
    element("div", "", ...before.map((other) => rowOf(other, false))));
}

function stepToProblem(direction) {
  const problems = listed.filter((item) => item.level);
  const at = problems.indexOf(chosenInList), time = chosen?.start ?? -direction * Infinity;
  const near = direction > 0 ? problems.find((one) => one.start >= time) : problems.findLast((one) => one.start <= time);
  const found = (at < 0 ? near : problems[at + direction]) ?? problems.at(direction > 0 ? 0 : -1);
  if (found) choose(found);
}

function zoom(factor, share) {
  const ofChosen = chosen ? (chosen.from - axis.from) / axis.width : -1;
  axis.zoom(factor, share ?? (ofChosen >= 0 && ofChosen <= 1 ? ofChosen : 0.5));
  viewChanged();
}

function pan(share) {
  axis.show(axis.from + axis.width * share, axis.width);
  viewChanged();
}

function listenTo(lane) {
  const { canvas } = lane, tip = byId("tip");
  let drag = null;
  canvas.onpointerdown = (event) => {
    drag = { x: event.clientX, hasMoved: false };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (drag && (drag.hasMoved || Math.abs(event.clientX - drag.x) > 3)) {
      pan((drag.x - event.clientX) / canvas.clientWidth);
      drag = { x: event.clientX, hasMoved: true };
    }
    const item = drag ? null : itemAt(lane, axis, event.offsetX, event.offsetY);
    tip.hidden = !item;
    if (item) {
      tip.textContent = [`${clockOf(item.start)} ${item.title}`, summaryOf(item).slice(0, 200)].filter(Boolean).join(": ");
      tip.style.left = `${Math.min(event.clientX + 12, window.innerWidth - tip.offsetWidth - 8)}px`;
      tip.style.top = `${event.clientY + 18}px`;
    }
  };
  canvas.onpointerup = (event) => {
    const item = drag && !drag.hasMoved && itemAt(lane, axis, event.offsetX, event.offsetY);
    drag = null;
    if (item) choose(item);
  };
  canvas.onpointerleave = canvas.onpointercancel = () => { drag = null; tip.hidden = true; };
  canvas.ondblclick = (event) => zoom(4, event.offsetX / canvas.clientWidth);
  canvas.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(-event.deltaY / 200), event.offsetX / canvas.clientWidth);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / canvas.clientWidth);
    else return;
    event.preventDefault();
  }, { passive: false });
}

const ACTIONS = {
  in: () => zoom(2), out: () => zoom(0.5), fit: () => { axis.fit(); viewChanged(); },
  next: () => stepToProblem(1), previous: () => stepToProblem(-1),
};
const KEYS = {
  "+": ACTIONS.in, "=": ACTIONS.in, "-": ACTIONS.out, 0: ACTIONS.fit, n: ACTIONS.next, p: ACTIONS.previous,
  ArrowLeft: () => pan(-0.2), ArrowRight: () => pan(0.2),
};

function start() {
  for (const item of everything) {
    item.from = axis.positionOf(item.start);
    item.to = item.from + item.end - item.start;
  }
  const count = (test) => everything.reduce((sum, item) => sum + test(item), 0);
  const first = axis.periods[0].start, last = axis.periods.at(-1).end;
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  byId("summary").textContent = [
    `${dayOf(first)} ${clockOf(first, SECOND)} to ${dayOf(last) === dayOf(first) ? "" : `${dayOf(last)} `}${clockOf(last, SECOND)} ${zone}`,
    counted(new Set(data.lanes.map((lane) => lane.server).filter(Boolean)).size, "server"),
    counted(count((item) => item.kind === "call"), "call"),
    counted(count((item) => item.kind !== "span" && item.level > 0), "problem"),
  ].join(" · ");
  byId("note").textContent = printable(data.note);
  byId("detail").append(element("p", "faint", "Click a state, a call or a marker to see its cause."));
  for (const lane of lanes) {
    byId("lanes").append(lane.row);
    listenTo(lane);
  }
  for (const [id, action] of Object.entries(ACTIONS)) byId(id).onclick = action;
  document.onkeydown = (event) => {
    if (event.target !== byId("filter") && !(event.ctrlKey || event.metaKey || event.altKey)) KEYS[event.key]?.();
  };
  byId("filter").oninput = byId("problems").onchange = applyFilter;
  byId("scroller").onscroll = window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = draw;
  applyFilter();
}

start();
