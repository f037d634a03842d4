"""Chat templates and their probes, for the other rl-stack packages. Written chats are rendered as sampled ones are."""

from rl_rollout.agents.escaping import Escaper
from rl_rollout.template import MARK, NEXT, PROBE, USER, ChatTemplate, any_of, marked_calls

__all__ = ["MARK", "NEXT", "PROBE", "USER", "ChatTemplate", "Escaper", "any_of", "marked_calls"]
