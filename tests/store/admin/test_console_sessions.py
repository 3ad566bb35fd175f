"""What the commands that work on a database do to people's sessions."""

from counterfoil import Principal
from counterfoil.store.encryption.cipher import VARIABLE
from counterfoil.store.resources import console_sessions
from tests.store.marked import MARK, columns_with, opened


def sign_in(db, *people):
    with opened(db) as database:
        for number, person in enumerate(people):
            new = console_sessions.NewSession(f"id {number}", f"state {number}", person, person.id, None, MARK, 3600)
            database.write(lambda tx, new=new: console_sessions.create(tx, new))


def signed_in(command, db):
    return sorted(it["user"] for it in command("sessions", "list", "--json", "--db", db).json())


def test_an_operator_ends_a_leavers(db, command):
    sign_in(db, Principal("ann@example.com", roles={"finance"}), Principal("ann@example.com"), Principal("bob", "acme"))

    assert "finance" in command("sessions", "list", "--db", db).exits(0).out
    assert "has no session" in command("sessions", "end", "bob", "--tenant", "default", "--db", db).exits(0).out
    assert "Ended 2 sessions" in command("sessions", "end", "Ann@example.com", "--db", db).exits(0).out
    assert signed_in(command, db) == ["bob"]


def test_a_restore_revives_none(db, blank, command):
    sign_in(db, Principal("ann"))
    command("db", "backup", "saved", "--db", db).exits(0)

    command("db", "restore", "saved", "--db", restored := blank()).exits(0)

    assert (signed_in(command, db), signed_in(command, restored)) == (["ann"], [])


def test_a_copy_keeps_them(sqlite_db, postgres, command, request):
    sign_in(sqlite_db, Principal("ann"))
    name = postgres.create()
    request.addfinalizer(lambda: postgres.drop(name))

    command("db", "copy", postgres.url(name), "--db", sqlite_db).exits(0)

    assert signed_in(command, postgres.url(name)) == ["ann"]
    command("db", "check", "--db", postgres.url(name)).exits(0)


def test_erasing_a_person_deletes_theirs(db, command):
    sign_in(db, Principal("ann-to-erase"), Principal("bob"))

    command("erase", "user", "ann-to-erase", "--yes", "--db", db).exits(0)

    assert (columns_with(db, "ann-to-erase"), signed_in(command, db)) == (set(), ["bob"])


def test_the_id_token_is_encrypted(db, command):
    sign_in(db, Principal("ann"))
    assert columns_with(db) == {"sessions.id_token"}
    command.env[VARIABLE] = command("encryption", "new-key").out.strip()

    command("encryption", "rotate", "--db", db).exits(0)

    assert (columns_with(db), signed_in(command, db)) == (set(), ["ann"])
