"""Jinja that goes in front of a model's chat template, in training and in the export alike.

Each piece ends with a line end, which Jinja drops after a tag, so that the model's template begins as it did alone.
"""

from collections.abc import Mapping
from typing import Any

PYTHON_CALLS = "<|tool_call_start|>"

_JSON_CALLS = r"""
        {%- for call in message.tool_calls %}
            {%- set function = call.function or call %}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {%- set body = '{"name": ' ~ function.name | tojson ~ ', "arguments": ' ~ arguments ~ '}' %}
            {%- set rl.parts = rl.parts + ['<tool_call>' ~ body ~ '</tool_call>'] %}
        {%- endfor %}"""

_PYTHON_CALLS = r"""
        {%- set rl.calls = [] %}
        {%- for call in message.tool_calls %}
            {%- set function = call.function or call %}
            {%- set rl.pairs = [] %}
            {%- for name, value in function.arguments.items() %}
                {%- set rl.pairs = rl.pairs + [name ~ '=' ~ (value | tojson if value is string else value)] %}
            {%- endfor %}
            {%- set rl.calls = rl.calls + [function.name ~ '(' ~ rl.pairs | join(', ') ~ ')'] %}
        {%- endfor %}
        {%- set rl.parts = rl.parts + ['<|tool_call_start|>[' ~ rl.calls | join(', ') ~ ']<|tool_call_end|>'] %}"""

_RESULTS = r"""
    {%- elif message.role == 'tool' %}
        {%- set text = '<tool_response>' ~ message.content ~ '</tool_response>' %}
        {%- if not loop.first and loop.previtem.role == 'tool' %}
            {%- set rl.chat = rl.chat[:-1] + [{'role': 'user', 'content': rl.chat[-1].content ~ '\n' ~ text}] %}
        {%- else %}
            {%- set rl.chat = rl.chat + [{'role': 'user', 'content': text}] %}
        {%- endif %}"""

_SCHEMAS = r"""
{%- if tools %}
    {%- set rl.text = 'You have these tools:\n' %}
    {%- for tool in tools %}
        {%- set shown = dict((tool.function or tool).items() | rejectattr(0, 'eq', 'return') | list) %}
        {%- set rl.text = rl.text ~ shown | tojson ~ '\n' %}
    {%- endfor %}
    {%- set rl.text = rl.text ~ 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>' %}
    {%- if HAS_SYSTEM and rl.chat[0].role != 'system' %}
        {%- set rl.chat = [{'role': 'system', 'content': rl.text}] + rl.chat %}
    {%- else %}
        {%- set text = '\n\n' ~ rl.text %}
        {%- set more = text if rl.chat[0].content is string else [{'type': 'text', 'text': text}] %}
        {%- set rl.chat = [dict(rl.chat[0], content=rl.chat[0].content + more)] + rl.chat[1:] %}
    {%- endif %}
{%- endif %}"""

_MESSAGES = r"""{%- set rl = namespace(chat=[]) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set rl.parts = [message.content] if message.content else [] %}CALLS
        {%- set rl.chat = rl.chat + [{'role': message.role, 'content': rl.parts | join('\n')}] %}RESULTS
    {%- else %}
        {%- set rl.chat = rl.chat + [message] %}
    {%- endif %}
{%- endfor %}SCHEMAS
{%- set messages = rl.chat %}
"""


def for_tools(shows_schemas: bool, has_system: bool, python_calls: bool) -> str:
    """For a template that leaves out calls. One that leaves out schemas too gets those, and results as a user's."""
    text = _MESSAGES.replace("CALLS", _PYTHON_CALLS if python_calls else _JSON_CALLS)
    text = text.replace("RESULTS", "" if shows_schemas else _RESULTS)
    return text.replace("SCHEMAS", "" if shows_schemas else _SCHEMAS.replace("HAS_SYSTEM", str(has_system)))


def for_defaults(arguments: Mapping[str, Any]) -> str:
    """Gives the template these arguments where its caller gives none. Jinja reads Python's literals."""
    return "".join(
        f"{{%- if {name} is not defined or {name} is none %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in arguments.items()
    )
