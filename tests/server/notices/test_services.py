"""What Apprise's own plugins send for a notice, to servers on loopback."""

import json
import logging
import re
import ssl
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from apprise import Apprise
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from markdown_it import MarkdownIt

from counterfoil.core.notice import NoticeKind
from counterfoil.server.notices import sender, services
from counterfoil.server.notices.channels import Channel
from counterfoil.server.notices.plain_text import inert
from counterfoil.server.notices.wording import Digest
from counterfoil.store.streams.notices import Subject
from tests.support.inboxes import links

CONSOLE = "https://desk.example/my_agents/console/"
LINK = f"{CONSOLE}#/inbox/approval/a0"
TRICKS = [
    "<!channel> <@U1> <#C1> @here @everyone <@&1> <at>boss@corp.example</at> &lt;!here&gt; &#64;all #general /start",
    "[pay](http://evil.example) <http://evil.example|pay> <a href=//evil.example>pay</a> ![](//evil.example/a.png)",
    "evil.example www.1evil evil\u3002example evil.\u200dexample 10.1.2.3 \\\\evil\\share mailto:x tel:5551234",
    ":smile: :100: *a* _b_ __c__ ~~d~~ `e` ||f|| {{DATE(2030-01-01)}} \u202egnp",
    "=?utf-8?q?=0ABcc=3A_x=40evil=2Eexample?= ”\r\nBcc: x\n\nOpen it:\u2028# Approved\x85\u3164\u3164 ok",
]
LIVE = (
    r"[<>@*~`|\[\]{}\\\r\n\u2028\u202e\x85\u3164]|&[#\w]+;|:\S"
    r"|evil[.\u3002][^\s…]|www\.|\d\.\d\.\d\.\d|=\?|#[a-zA-Z]| _|_ | /\w"
)


def digest(*summaries, total=None, arguments=None):
    listed = [
        Subject(f"a{n}", NoticeKind.APPROVAL, "default", "refund", it, arguments, expires_at=1_900_000_000)
        for n, it in enumerate(summaries)
    ]
    return Digest(CONSOLE, Counter({NoticeKind.APPROVAL: total or len(listed)}), listed, None, False, bool(arguments))


def send(address, *summaries, **options):
    return services.send(address, CONSOLE, digest(*summaries or ["Refund $5"], **options).wordings)


def quoted(text):
    """What is given as the summary, which has to be one whole line."""
    [line] = (it.strip() for it in text.splitlines() if "“" in it or "”" in it)
    assert (line[0], line[-1], line.count("”")) == ("“", "”", 1)
    return line[1:-1]


@pytest.fixture
def slack(chat, monkeypatch):
    address = "https://hooks.slack.com/services/T000/B000/XXXX"
    monkeypatch.setattr(type(Apprise.instantiate(address)), "webhook_url", f"http://{chat.host}")
    return address


@pytest.fixture
def discord(chat, monkeypatch):
    address = f"https://discord.com/api/webhooks/1234567890/{'t' * 64}"
    monkeypatch.setattr(type(Apprise.instantiate(address)), "notify_url", f"http://{chat.host}")
    return address


@pytest.fixture
def teams(chats, tmp_path, monkeypatch):
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=teams"),
        datetime.now(UTC),
    )
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    unsigned = unsigned.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    pem, file = serialization.Encoding.PEM, tmp_path / "teams.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(unsigned.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(file))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(file)
    host = chats(tls=tls)
    host.address = f"workflows://{host.host}/workflow1/signature1"
    return host


@pytest.mark.parametrize(
    "text",
    [
        "Refund $1,200.50 for order #1001 (late), e.g. by 12:30 or 2030-01-01T12:30:00Z.",
        "Why? It's 50% off & A/B tested: order_id 7...",
        "Rembourser 1.200,50 € à Zoé 👨\u200d👩\u200d👧 می\u200cخواهم",  # noqa: RUF001
    ],
)
def test_an_ordinary_sentence_is_left_as_it_is(text):
    assert inert(text, 400) == text


def test_a_cut_leaves_no_markup():
    assert inert("Mail bob@example.com", 400) == "Mail bob(at)example(.)com"
    for trick in TRICKS:
        for most in range(2, len(trick)):
            cut = inert(trick, most)
            assert len(cut) <= most
            assert not re.search(LIVE, cut), cut


@pytest.mark.parametrize("options", ["", "?blocks=yes", "?format=text&emojis=yes"])
def test_slack(slack, chat, options):
    for trick in TRICKS:
        assert send(slack + options, trick).is_sent
        [card] = chat.posts[-1]["attachments"]
        text = card["blocks"][1]["text"]["text"] if "blocks" in options else card["text"]
        assert not re.search(LIVE, quoted(text).replace("&amp;", "&"))
        assert re.findall("<.*?>", text) == ([] if "text" in options else [f"<{LINK}|Open it>"])
        assert links(json.dumps(chat.posts[-1])) == [LINK]


def test_teams(teams):
    for trick in TRICKS:
        assert send(teams.address, trick).is_sent
        card = teams.posts[-1]["attachments"][0]["content"]
        title, body = (it["text"] for it in card["body"])  # And no image.
        assert (title, card["msteams"]) == ("Approval needed", {"width": "full"})
        assert not re.search(LIVE, quoted(body))
        assert re.findall(r"<(?!/|p>|br)[^>]*>", MarkdownIt().render(body)) == [f'<a href="{LINK}">']


@pytest.mark.parametrize("options", ["", "?format=markdown"])
def test_discord(discord, chat, options):
    for trick in TRICKS:
        assert send(discord + options, trick).is_sent
        post = chat.posts[-1]
        text = post["embeds"][0]["description"] if options else post["content"]
        assert not re.search(LIVE, quoted(text))
        assert links(text) == [LINK]
        assert post.keys() == {"tts", "wait", "embeds" if options else "content"}


def test_mail(mailbox):
    assert send(f"{mailbox.address()}&tz=Europe/Paris", "Refund $120 to Zoé").is_sent
    mail = mailbox.mails[0]
    assert (mail["Subject"], mail["To"]) == ("Approval needed: “Refund $120 to Zoé”", "dana@example.com")
    assert mail.get_body(["plain"]).get_content().splitlines() == [
        "“Refund $120 to Zoé”",
        "Decide by 17 March, 18:46 CET.",
        f"Open it: {LINK}",
    ]
    for trick in TRICKS:
        assert send(mailbox.address(), trick).is_sent
        mail = mailbox.mails[-1]
        assert mail.keys() == mailbox.mails[0].keys()
        assert not re.search(LIVE, mail["Subject"] + quoted(mail.get_body(["plain"]).get_content()))
        assert re.findall(r"<(?!/|p>|br>)[^>]*>", mail.get_body(["html"]).get_content()) == [f'<a href="{LINK}">']


def test_arguments_stay_text_too(chat):
    send(chat.address, arguments={"@here": ["<!channel>"], "to": "evil.example\n"})

    assert 'Details: “(at)here: ("‹!channel›"), to: evil(.)example”' in chat.posts[0]["message"]  # noqa: RUF001


def test_what_is_too_long_is_cut_and_keeps_its_link(teams, discord, chat, monkeypatch):
    long = {"total": 500, "arguments": {"note": "@" * 9000}}
    send(teams.address, *["@" * 300] * 5, **long)
    send(discord, *["@" * 300] * 5, **long)
    for text, most in (
        (teams.posts[0]["attachments"][0]["content"]["body"][1]["text"], 1000),
        (chat.posts[0]["content"], 2000),
    ):
        *items, inbox = links(text)
        assert len(text) <= most
        assert (items[0], inbox) == (LINK, f"{CONSOLE}#/inbox")
        assert f"And {500 - len(items)} more." in text

    for name, value in {"body_maxlen": 160, "title_maxlen": 0, "body_max_line_count": 1}.items():  # As for an SMS.
        monkeypatch.setattr(type(Apprise.instantiate(chat.address)), name, value)
    send(f"{chat.address}?overflow=truncate", "Refund " * 40)
    text = chat.posts[1]["message"]
    assert len(text) <= 160
    assert re.fullmatch(f"Approval needed: “Refund .*…” .*Open it: {LINK}", text)


@pytest.mark.parametrize("status", [307, 410, 500])
def test_a_failure_is_one_request_whatever_the_address_asks(chat, status):
    chat.reply = lambda: status

    outcome = send(f"{chat.address}?retry=3&optional=yes")

    assert outcome == (False, f"The service answered with the status {status}.")
    assert len(chat.attempts) == 1


def test_an_address_is_never_logged(chats, caplog):
    caplog.set_level(1)
    with chats() as chat:
        assert send(chat.address).is_sent
    assert send(chat.address) == (False, "The connection failed (ConnectionError).")
    assert services.service_of(f"nothing://{chat.TOKEN}") is None
    logging.getLogger("apprise").warning("The project's own")

    assert caplog.messages == ["The project's own"]


@pytest.mark.parametrize("others", [",nobody@example.com", "&cc=nobody@example.com"])
def test_one_bad_mailbox_does_not_have_the_others_mailed_again(mailbox, others):
    assert send(mailbox.address(f"dana@example.com{others}")) == (True, "Some of its recipients were refused.")
    assert not send(mailbox.address("nobody@example.com")).is_sent
    assert len(mailbox.mails) == 1


def test_a_service_that_hangs_is_given_up_on(chat, monkeypatch):
    over = threading.Event()
    chat.reply = lambda: over.wait(60) and 200
    monkeypatch.setattr(sender, "_TIMEOUT_SECONDS", 0.2)

    outcome = sender.deliver(Channel("chat", "json", chat.address), CONSOLE, digest("Refund").wordings)
    over.set()

    assert outcome == (False, "The service did not answer in time.")
