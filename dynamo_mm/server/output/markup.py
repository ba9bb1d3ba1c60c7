"""The text in which models write their reasoning and their tool calls."""

import json
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
TAGS = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE)


class Thinking(Enum):
    """Whether an answer starts with reasoning."""

    NEVER = auto()
    MAYBE = auto()  # if the model writes the opening tag
    OPEN = auto()  # the prompt ends with the opening tag


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, its header, its JSON arguments, `ending` and `closing`."""

    opening: str
    before_name: str
    after_name: str
    ending: str
    closing: str

    def header(self, name: str) -> str:
        return self.before_name + name + self.after_name

    def write(self, name: str, arguments: Any) -> str:
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return self.opening + self.header(name) + text + self.ending + self.closing


# Qwen's, which is also taught to models whose template knows no tools.
TAGGED_CALLS = CallFormat(CALL_OPEN, '\n{"name": "', '", "arguments": ', "}\n", CALL_CLOSE)
# Llama 3's.
BARE_CALLS = CallFormat("", '{"name": "', '", "parameters": ', "}", "")
