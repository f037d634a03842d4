import pytest

from rl_config.support.thinking import MARKERS, open_marker, split_thinking


@pytest.mark.parametrize(("opens", "ends"), MARKERS.items())
def test_the_reply_follows_the_last_end_and_unfinished_thinking_has_none(opens, ends):
    assert split_thinking(f"{opens}\n1\n{ends}\n\n7") == ("1", "7")
    assert split_thinking(f"1{ends}7") == ("1", "7")
    assert split_thinking(f"{opens}1{ends}2{opens}3{ends}7") == ("1\n3", "7")
    assert split_thinking(f"{opens}1") == ("1", "")
    assert split_thinking(f"{opens}1{ends}7{opens}2") == ("1\n2", "")
    assert open_marker(f"assistant\n{opens}\n") == opens
    assert open_marker(f"assistant\n{opens}\n\n{ends}\n\n") == ""


def test_a_text_without_markers_is_the_reply_unless_the_prompt_opened_the_thinking():
    assert split_thinking(" 7") == ("", " 7")
    assert split_thinking(" 7", opened=True) == ("7", "")
