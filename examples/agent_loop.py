"""An agent on asyncio, with the MCP servers of the project in the current folder.

pip install anthropic
ANTHROPIC_API_KEY=... python agent_loop.py "What changed in the orders table today?"
"""

import asyncio
import sys

from anthropic import AsyncAnthropic

import mcpledger.aio

MODEL = "claude-sonnet-5-6"


async def ask(request: mcpledger.PermissionRequest) -> bool:
    answer = await asyncio.to_thread(input, f"Allow {request.name} {request.arguments!r}? [y/N] ")
    return answer.strip().lower() == "y"


async def main(question: str) -> None:
    async with AsyncAnthropic() as client, mcpledger.aio.open_host(project=".", ask=ask) as host:
        await host.wait_ready(timeout=10)
        box = host.toolbox()  # Behind a gateway that lacks tool search: toolbox(defer_loading=False).
        messages = await box.expand(question)
        while True:
            reply = await client.messages.create(
                model=MODEL,
                max_tokens=16_000,  # Thinking counts too.
                system=box.instructions(),
                tools=box.definitions(),
                messages=messages,
                cache_control={"type": "ephemeral"},
            )
            # Send the whole content back, and only ever append: thinking is bound to all that precedes it.
            messages.append({"role": "assistant", "content": reply.content})
            if reply.stop_reason != "tool_use":
                for task in box.tasks():  # Calls that took so long that they went on in the background.
                    await box.wait(task)
            answers = await box.respond(reply)
            if not answers:
                break
            messages += answers
    print("\n".join(block.text for block in reply.content if block.type == "text"))


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or "Which tools do you have?"))
