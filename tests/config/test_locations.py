"""An embedding program's own folders."""

from mcpledger import Locations


def test_paths_may_be_text_and_do_not_move_with_the_current_folder(scratch):
    given = Locations(state="state", managed="~/managed", user_dir=scratch.claude, user_file="user.json")
    assert (given.state, given.managed) == (scratch.project / "state", scratch.home / "managed")
    assert (given.user_dir, given.user_file) == (scratch.claude, scratch.project / "user.json")
