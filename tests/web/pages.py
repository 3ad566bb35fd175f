"""What tests do on the console's pages."""

from tests.support.service import eventually

ASK = {"input": {"messages": ["Please refund my lamp"]}, "wait": True}

WIDE = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def press_at_once(*buttons, url="**/v1/**", each=1):
    """Double-click a button in each of several tabs, and let no request reach the server until every tab has sent one.

    Returns the statuses of the replies, one for each request that the tabs sent. `each` is how many one press sends.
    """
    pages, held = [it.page for it in buttons], []

    def hold(route):
        route.continue_() if route.request.method == "GET" else held.append(route)

    def sent_by(page):
        return sum(it.request.frame.page == page for it in held)

    for page in pages:
        page.route(url, hold)
    for it in buttons:
        it.dblclick()
    eventually(lambda: pages[0].wait_for_timeout(1) or all(sent_by(page) >= each for page in pages))
    for route in held:
        route.continue_()
    statuses = [route.request.response().status for route in held]
    for page in pages:
        page.unroute(url, hold)
    return statuses
