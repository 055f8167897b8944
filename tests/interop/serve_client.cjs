// The TypeScript SDK's client, steered by lines on stdin: [method, params]. Each result is a line on stdout.
const readline = require("node:readline");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const { ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");

async function main({ url, headers, command, args }) {
  const client = new Client({ name: "typescript", version: "1" }, { capabilities: { elicitation: {} } });
  client.setRequestHandler(ElicitRequestSchema, async () => ({ action: "accept", content: { name: "Ada" } }));
  await client.connect(
    url
      ? new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } })
      : new StdioClientTransport({ command, args, env: process.env }),
  );
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [method, params] = JSON.parse(line);
    const progress = [];
    const result = await (method === "callTool"
      ? client.callTool(params, undefined, { onprogress: (step) => progress.push(step.progress) })
      : client[method](params));
    console.log(JSON.stringify({ ...result, progress }));
  }
  await client.close();
}

main(JSON.parse(process.argv[2]));
