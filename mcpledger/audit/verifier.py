"""Checks a log against itself, and against heads that were kept somewhere else."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from mcpledger.events.pages import content_digest
from mcpledger.events.records import chain, chain_start
from mcpledger.store.base import Head, LogDamaged, Removals, Row, Store, pages_named

_BEFORE_ALL = -(2**63)  # A row can be inserted under any number.


class Damage(NamedTuple):
    """The first thing that is wrong with a log, and where."""

    reason: str
    seq: int | None = None
    run: str | None = None


@dataclass
class Findings:
    """The result of `verify`."""

    records: int = 0  # Those that are intact, before any damage.
    listings: int = 0
    removed: int = 0  # Records that retention says it removed.
    resumed: int = 0  # Places where a run goes on after such records.
    heads: dict[str, Head] = field(default_factory=dict)
    confirmed: int = 0  # Saved heads that are in the log.
    pruned_heads: int = 0  # Saved heads that cannot be checked, since retention says it removed them.
    damage: Damage | None = None
    lacks_run: bool = False  # The damage is a whole run's absence, which rotation explains too.


def verify(log: Store, against: Collection[tuple[str, Head]] = ()) -> Findings:
    """Check every record and listing, and the saved heads `against`. Stops at the first damage."""
    findings = Findings()
    try:
        with ThreadPoolExecutor(1) as pool, log.snapshot():
            file_error = pool.submit(log.integrity_error)
            findings.damage = _Verifier(log, against, findings).run()
            if findings.damage is None and file_error.result():
                findings.damage = Damage(
                    f"every record is intact, but the file is damaged: {file_error.result()}"
                )
    except LogDamaged as error:
        findings.damage = Damage(error.cause)
    return findings


class _Verifier:
    """One pass over a log, which fills in the findings."""

    def __init__(self, log: Store, against: Collection[tuple[str, Head]], findings: Findings) -> None:
        self._log, self._findings = log, findings
        self._against = against
        self._unseen_heads = {bytes.fromhex(head.hash) for _, head in against}
        self._intact_pages: dict[str, bool] = {}
        self._first_seqs: dict[str, int] = {}
        self._missing = 0

    def run(self) -> Damage | None:
        try:
            self._removals = self._log.removals()
        except LogDamaged:
            self._removals = Removals(set())  # The pass over the records finds the place.
        self._findings.removed = self._removals.total
        return (
            self._check_records()
            or self._check_listings()
            or self._check_saved_heads()
            or self._check_index()
        )

    def _check_records(self) -> Damage | None:
        last_rows: dict[str, Row] = {}
        seq = 0
        try:
            for row in self._log.rows(after=_BEFORE_ALL):
                if row.seq != seq + 1 and (damage := self._check_missing_numbers(seq, row.seq)):
                    return damage
                seq, last = row.seq, last_rows.get(row.run)
                if damage := self._check_chain(last, row) or self._check_pages_of(row):
                    return damage
                self._unseen_heads.discard(row.hash)
                last_rows[row.run] = row
                self._findings.records += 1
        finally:
            self._findings.heads = {run: Head(row.seq, row.hash.hex()) for run, row in last_rows.items()}
        if self._missing != self._removals.total:
            counts = f"{self._missing} records are gone, but retention removed {self._removals.total}"
            return Damage(f"up to record {self._removals.horizon}, {counts}")
        return None

    def _check_missing_numbers(self, before: int, after: int) -> Damage | None:
        if after < 1:
            return Damage(f"record {after} was inserted: the first is number 1", after)
        first = max(before, self._removals.horizon) + 1
        self._missing += after - before - 1
        if first >= after:
            return None
        which = f"record {first} was" if first == after - 1 else f"records {first} to {after - 1} were"
        return Damage(f"{which} removed, and not by retention", first)

    def _check_chain(self, last: Row | None, row: Row) -> Damage | None:
        """Check that a row follows the last of its run, begins the run, or goes on after retention."""
        self._first_seqs.setdefault(row.run, row.seq)
        if chain(last.hash if last else chain_start(row.run), row.body) == row.hash:
            return None
        for run, anchor in self._removals.anchors:
            if run == row.run and chain(previous := bytes.fromhex(anchor), row.body) == row.hash:
                self._findings.resumed += 1
                self._unseen_heads.discard(previous)
                return None
        place = f"the start of run {row.run}" if last is None else f"record {last.seq} of run {row.run}"
        causes = "it was edited, inserted or moved, or one between them was removed"
        return Damage(f"record {row.seq} does not follow from {place}: {causes}", row.seq, row.run)

    def _check_pages_of(self, row: Row) -> Damage | None:
        for digest in pages_named(row.body):
            if not self._intact_pages.get(digest) and (problem := self._page_problem(digest)):
                return Damage(
                    f"the listing {digest}, which record {row.seq} names, {problem}", row.seq, row.run
                )
        return None

    def _page_problem(self, digest: str) -> str:
        content = self._log.page_content(digest)
        self._intact_pages[digest] = content is not None and content_digest(content) == digest
        return "" if self._intact_pages[digest] else "was removed" if content is None else "was edited"

    def _check_listings(self) -> Damage | None:
        for digest in self._log.page_digests():
            if digest not in self._intact_pages and self._page_problem(digest):
                return Damage(f"the listing {digest} was edited or inserted")
            self._findings.listings += 1
        return None

    def _check_saved_heads(self) -> Damage | None:
        for run, head in sorted(self._against, key=lambda pair: pair[1].seq):
            if bytes.fromhex(head.hash) not in self._unseen_heads:
                self._findings.confirmed += 1
            elif head.seq <= self._removals.horizon and head.seq < self._first_seqs.get(run, head.seq + 1):
                self._findings.pruned_heads += 1
            elif (last := self._findings.heads.get(run)) is None:
                self._findings.lacks_run = True
                causes = "it was removed, or the log was rotated and an earlier file holds it"
                return Damage(f"run {run} is not in this file: {causes}", head.seq, run)
            else:
                problem = "was cut short" if last.seq < head.seq else "was rewritten"
                return Damage(
                    f"run {run} {problem}: its saved head, record {head.seq}, is missing", head.seq, run
                )
        return None

    def _check_index(self) -> Damage | None:
        """Check the index of segments, in which a run could be hidden from `status` and `export`."""
        for run, seq in self._first_seqs.items():
            if self._log.segment_start(run, seq) != seq:
                return Damage(f"run {run} is missing from the index of segments, at record {seq}", seq, run)
        return None
