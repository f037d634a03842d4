"""An ordinary agent. It knows nothing of training but the URL that it is given."""

import json

from openai import AsyncOpenAI
from reward import score
from tools import calc

PARAMETERS = {"type": "object", "properties": {"expr": {"type": "string"}}, "required": ["expr"]}
TOOLS = [{"type": "function", "function": {"name": "calc", "description": calc.__doc__, "parameters": PARAMETERS}}]


async def solve(row, url):
    messages = list(row["prompt"])
    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        while True:
            response = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
            reply = response.choices[0].message
            messages.append(reply.model_dump())
            if not reply.tool_calls:
                return score(reply.content, row["answer"], messages)
            for call in reply.tool_calls:
                try:
                    result = calc(**json.loads(call.function.arguments))
                except (TypeError, ValueError) as error:
                    result = f"Error: {error}"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
