"""`counterfoil resolve` on a database names the attempt that was shown."""

from tests.cli.command import suggested


def test_a_command_taken_from_the_shells_history_sends_nothing_more(on_each_db):
    project = on_each_db
    project.env["TROUBLE"] = "timeout"
    waiting = project("run", "--input", '{"pay": "friend"}').exits(3)
    resend = suggested(waiting, r"resolve \w+ never-applied")

    project(*resend).exits(3)
    project(*resend).refuses(5, "attempt 2")
    project(*resend[:3]).refuses(5, "--attempt 2")

    assert len(project.sent()) == 2
    assert "unknown (attempt 2)" in project("effects").exits(0).out
    project(*resend[:3], "--attempt", "2").exits(3)
    assert len(project.sent()) == 3
