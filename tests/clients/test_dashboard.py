"""The dashboard, in headless Chromium against the real server."""

import json
import re
import shutil
import subprocess

import pytest
from conftest import MODEL, ROOT
from plain import DEADLINE_SECONDS, HOSTILE, KEYS, call, ok, prompt, wait_for
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=DEADLINE_SECONDS * 1000)

WITHOUT_TEMPLATE = "distilbert/distilgpt2"
BUILT_INS = ROOT / "host/sandbox/builtins"


@pytest.fixture(scope="module")
def browser():
    path = subprocess.run([ROOT / "scripts/find-chromium"], stdout=subprocess.PIPE, text=True, check=True).stdout
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path.strip(), args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def url(start_server):
    url = start_server(*KEYS, "--max-loaded-models=1", "--memory=2GiB")
    ok(url, "PUT", f"/models/{HOSTILE}", {"source": MODEL, "dtype": "f16"})
    return url


@pytest.fixture
def visit(browser):
    """Gives a function that opens the page. No page may throw, break its policy or call elsewhere."""
    faults, context = [], browser.new_context()
    context.set_default_timeout(DEADLINE_SECONDS * 1000)

    def visit(url, key=None):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.dismiss() or dialog.message))
        page.on("request", lambda request: request.url.startswith(f"{url}/") or faults.append(request.url))
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.goto(url)
        if key:
            enter_key(page, key)
        return page

    yield visit
    context.close()
    assert not faults


def enter_key(page, key):
    expect(page.get_by_label("Key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def run(page, constraint="None", detail=None):
    """Submits the playground, and gives its reply and its note."""
    page.get_by_label("Constraint").select_option(label=constraint)
    if detail is not None:
        page.locator("#detail textarea").fill(detail)
    page.get_by_role("button", name="Run").click()
    return page.get_by_label("Reply"), page.locator("#playground .note")


def row(page, section, name):
    return page.locator(f"#{section} tbody tr").filter(has_text=name)


def answer(page, button):
    page.get_by_role("dialog").get_by_role("button", name=button).click()


def test_each_key_sees_what_it_may(visit, url):
    page = visit(url, key="wrong é ✓")
    expect(page.locator("#key-error")).to_contain_text("not one of this server's")
    expect(page.locator("main")).to_be_hidden()
    charts = ["Memory", "Requests", "Tokens a second"]
    for key, sections, limits in [
        ("user", ["Playground"], "may only generate"),
        ("red", ["Usage", "Plugins", "Playground"], "its team's plugins"),
        ("admin", [*charts, "Models", "Evictions", "Usage", "Plugins", "Playground"], None),
    ]:
        enter_key(page, key)
        expect(page.get_by_role("heading", level=2)).to_have_text(sections)
        expect(page.locator("#role:visible")).to_have_text([re.compile(limits)] if limits else [])
        expect(run(page, "Regular expression", "yes|no")[0]).to_have_text(re.compile("^(yes|no)$"))
        page.reload()
        assert page.url == f"{url}/" and page.evaluate("localStorage.length + document.cookie.length") == 0
        page.get_by_role("button", name="Change key").click()


def test_a_team_sees_its_own_usage_and_an_admin_sees_all(visit, url):
    red, admin = visit(url, key="red"), visit(url, key="admin")
    for key in ["red", "user"]:
        assert call(url, "POST", "/generate", prompt(), key=key)[0] == 200
    figures = [str(figure) for figure in ok(url, "GET", "/usage")["teams"]["red"].values()]
    for page, teams in [(red, ["red"]), (admin, ["red", "No team"])]:
        expect(page.locator("#usage tbody th")).to_have_text(teams)
        expect(row(page, "usage", "red").locator("td")).to_have_text(figures)


def test_models_load_and_unload_and_evictions_are_explained(visit, url):
    page = visit(url, key="admin")
    other = row(page, "models", HOSTILE)
    other.get_by_role("button", name="Load").press("Enter")
    expect(other.locator(".state")).to_have_text("loaded")
    expect(page.locator("#evictions li").first).to_contain_text(f"Loading {HOSTILE} would have passed")
    expect(page.locator("#evictions li bdi").first).to_have_text("s")

    # The button has kept the focus through the refreshes.
    expect(page.locator("#models .note")).to_have_text(f"{HOSTILE} is loaded.")
    page.keyboard.press("Enter")
    expect(other.locator(".state")).to_have_text("unloaded")
    assert [model["state"] for model in ok(url, "GET", "/models")] == ["unloaded", "unloaded"]
    expect(page.locator("#memory .legend")).to_contain_text("Weights 0 B")
    assert page.locator("main img").count() == 0


def test_the_chart_opens_with_what_happened_before(visit, url):
    ok(url, "POST", "/generate", prompt())
    wait_for(lambda: ok(url, "GET", "/status/history")[-1]["memory"]["weights"] > 0)
    ok(url, "POST", "/models/unload", {"model": "s"})
    page = visit(url, key="admin")
    expect(page.locator("#memory .legend")).to_contain_text("Weights 0 B")
    expect(page.locator("#memory svg")).to_contain_text("2 GiB")
    # The weights are drawn on top of what is always there, and once stood far above it.
    other, weights = (page.locator(f"#memory polygon.{color}") for color in ["gray", "blue"])
    tops = [min(float(point.split(",")[1]) for point in a.get_attribute("points").split()) for a in [other, weights]]
    assert tops[0] - tops[1] > 10


def test_the_playground_streams_constrains_and_stops(visit, url):
    page = visit(url, key="user")
    reply, note = run(page, "JSON schema")
    expect(note).to_contain_text(re.compile(r"tokens from s .*grammar"))
    assert list(json.loads(reply.text_content())) == ["city", "country"]

    markup = "<img src=x onerror=alert[1]><b>hi</b>"
    run(page, "Regular expression", re.escape(markup))
    expect(reply).to_have_text(markup)
    expect(note).to_contain_text("tokens from s")
    assert reply.locator("*").count() == 0

    run(page, "JSON schema", "{")
    expect(note).to_contain_text("Cannot read the schema as JSON")
    run(page, "Regular expression", "(")
    expect(note).to_contain_text("plugin `grammar`")

    page.get_by_label("Send as").select_option("text")
    page.get_by_label("Prompt").fill("1, 2, 3,")
    page.get_by_label("Max tokens").fill("8000")
    run(page)
    expect(reply).to_contain_text("4, 5, 6")
    page.get_by_role("button", name="Stop").click()
    expect(note).to_have_text("Stopped.")
    wait_for(lambda: 'finish="cancelled"} 1' in call(url, "GET", "/metrics")[1])


def test_a_plugin_is_uploaded_used_and_blamed(visit, url, wasm):
    page = visit(url, key="red")
    note = page.locator("#plugins .note")
    rogue = wasm / "rogue_filter.wasm"
    for file, name, outcome in [
        (rogue, "blue.rogue", "only the plugins named `red.*`"),
        (ROOT / "README.md", "red.readme", "Cannot upload red.readme"),
        (rogue, "red.rogue", "Uploaded the filter red.rogue"),
    ]:
        page.get_by_label("Wasm file").set_input_files(file)
        page.get_by_label("Name", exact=True).fill(name)
        page.get_by_role("button", name="Upload").click()
        expect(note).to_contain_text(outcome)

    page.get_by_label("Constraint").select_option("filter")
    page.get_by_label("Filter name").fill("red.rogue")
    page.get_by_label("Max tokens").fill("4")
    reply, note = run(page, "Filter", "{}")
    expect(note).to_contain_text("red.rogue: started")
    run(page, "Filter", json.dumps({"do": "<img src=x>"}))
    expect(note).to_contain_text('no act "<img src=x>"')
    # A failure after the first token comes as an event.
    run(page, "Filter", json.dumps({"do": "panic", "after": 2}))
    expect(note).to_contain_text("on purpose")
    expect(reply).not_to_be_empty()
    cells = row(page, "plugins", "red.rogue").locator("td")
    expect(cells).to_have_text(["3", re.compile("s$"), re.compile("iB$"), "11 trapped", "Remove"])
    assert page.locator("main img").count() == 0


def test_the_playground_takes_a_parser_and_a_sampler(visit, url, wasm):
    for name, file in [("cards", "redact.wasm"), ("odd", "rogue_sampler.wasm")]:
        ok(url, "PUT", f"/plugins/{name}", (wasm / file).read_bytes())
    page = visit(url, key="admin")
    expect(page.locator("#parsers option[value=cards], #samplers option[value=odd]")).to_have_count(2)
    page.get_by_label("Parser").fill("cards")
    reply, note = run(page, "Regular expression", "Use 4111111111111111")
    expect(reply).to_have_text("Use " + "#" * 16)
    page.get_by_label("Sampler").fill('odd={"do": "a=b"}')
    run(page)
    expect(note).to_contain_text('no act "a=b"')
    for name in ["cards", "odd"]:
        ok(url, "DELETE", f"/plugins/{name}")


def test_markup_cannot_be_made_from_a_string(browser, url):
    page = browser.new_page()
    page.goto(url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    page.close()


def test_it_fits_a_phone_and_follows_the_color_scheme(visit, url):
    page = visit(url, key="admin")
    page.set_viewport_size({"width": 360, "height": 700})
    expect(row(page, "models", HOSTILE)).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for scheme, background in [("light", "rgb(244, 245, 247)"), ("dark", "rgb(14, 17, 22)")]:
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)


def test_a_gpu_gets_a_chart_of_its_own(visit, url):
    """There is no GPU here, so the host's ledger is passed off as two."""
    page = visit(url)

    def add_gpu(route):
        status = route.fetch().json()
        gpus = [{"name": f"cuda:{n}", "memory": status["memory"] | {"budget": 40 << 30}} for n in range(2)]
        total = status["memory"] | {"budget": 80 << 30, "kv": 3 << 30}
        route.fulfill(json=status | {"gpu_memory": total, "devices": status["devices"] + gpus})

    expect(page.get_by_label("Key")).to_be_focused()
    page.route("**/status", add_gpu)
    enter_key(page, "admin")
    expect(page.locator("#gpu-memory")).to_contain_text(re.compile("KV 3 GiB.*80 GiB"))
    expect(page.locator("#tiles")).to_contain_text(re.compile("cuda:0.*of 40 GiB.*cuda:1.*of 40 GiB"))
    page.unroute_all(behavior="ignoreErrors")


def test_it_says_when_the_server_has_gone_and_recovers(visit, start_server, processes):
    url = start_server()
    page = visit(url)
    expect(page.locator("#connection")).to_have_text("Live")
    processes[url].kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(run(page)[1]).to_contain_text("does not answer")
    page.get_by_role("button", name="Unload s").click()
    expect(page.locator("#models .note")).to_contain_text("does not answer")

    start_server("--memory=1GiB", port=url.rsplit(":", 1)[1])
    expect(page.locator("#tiles")).to_contain_text("of 1 GiB")
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("main .note")).to_have_text(["", "", ""])


def test_a_model_is_added_replaced_and_removed(visit, start_server):
    url = start_server()
    page = visit(url)
    note, name = page.locator("#models .note"), f"a/{HOSTILE}?#%"

    def add(source, name):
        page.get_by_label("Hub id").fill(source)
        page.get_by_label("Name (optional)").fill(name)
        page.keyboard.press("Enter")

    def sources():
        return {model["name"]: model["options"]["source"] for model in ok(url, "GET", "/models")}

    add("/no/such/folder", "")
    expect(note).to_contain_text(re.compile("Cannot add folder: .*neither a folder"))
    add(f" {WITHOUT_TEMPLATE} ", "")
    expect(note).to_have_text(f"Added {WITHOUT_TEMPLATE}.")
    add(MODEL, name)
    expect(note).to_have_text(f"Added {name}.")
    add(WITHOUT_TEMPLATE, name)
    answer(page, "Cancel")
    assert sources() == {"s": MODEL, WITHOUT_TEMPLATE: WITHOUT_TEMPLATE, name: MODEL}
    add(WITHOUT_TEMPLATE, name)
    answer(page, "Replace")
    expect(note).to_have_text(f"Replaced {name}.")
    assert sources()[name] == WITHOUT_TEMPLATE

    # By keyboard alone. Escape declines, even though the dialog's last answer was yes.
    remove = page.get_by_role("button", name=f"Remove {name}")
    remove.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text(f"Remove {name}?")
    page.keyboard.press("Escape")
    expect(remove).to_be_enabled()
    expect(remove).to_be_focused()
    assert name in sources()
    for key in ["Enter", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(remove).to_have_count(0)
    expect(page.get_by_role("group", name="Models")).to_be_focused()
    assert list(sources()) == ["s", WITHOUT_TEMPLATE] and page.locator("main img, dialog img").count() == 0


def test_a_plugin_is_named_after_its_file_and_replaced_or_removed_only_when_confirmed(visit, start_server, tmp_path):
    url = start_server(*KEYS)
    page = visit(url, key="admin")
    file, name = page.get_by_label("Wasm file"), page.get_by_label("Name", exact=True)
    note, upload = page.locator("#plugins .note"), page.get_by_role("button", name="Upload")
    first, second = tmp_path / "first.wasm", tmp_path / "My filter (2).WASM"
    shutil.copy(BUILT_INS / "ban.wasm", first)
    shutil.copy(BUILT_INS / "length.wasm", second)

    file.set_input_files(first)
    upload.click()
    expect(note).to_contain_text("Uploaded the filter first")
    digest = ok(url, "GET", "/plugins/first")["digest"]

    # Only a name that was typed before any file was chosen outlasts the choice.
    name.fill("mine")
    for chosen, expected in [(first, "mine"), (second, "My-filter-2"), (first, "first"), (second, "My-filter-2")]:
        file.set_input_files(chosen)
        expect(name).to_have_value(expected)

    name.fill("first")
    upload.click()
    answer(page, "Cancel")
    expect(upload).to_be_enabled()
    assert ok(url, "GET", "/plugins/first")["digest"] == digest
    upload.click()
    answer(page, "Replace")
    expect(name).to_have_value("")
    assert ok(url, "GET", "/plugins/first")["digest"] != digest

    expect(page.locator("#plugins").get_by_role("button", name="Remove")).to_have_count(1)
    ok(url, "PUT", "/models/filtered", {"source": MODEL, "filters": [{"name": "first"}]})
    page.get_by_role("button", name="Remove first").dblclick()
    answer(page, "Remove")
    expect(note).to_contain_text(re.compile("Cannot remove first: .*filtered"))
    ok(url, "DELETE", "/models/filtered")
    page.get_by_role("button", name="Remove first").click()
    answer(page, "Remove")
    expect(row(page, "plugins", "first").filter(has_not_text="warm-first")).to_have_count(0)
    expect(note).to_have_text("Removed first.")

    ok(url, "PUT", "/plugins/first", first.read_bytes())
    expect(note).to_be_empty()


def test_a_plugin_is_upgraded_with_its_config_and_rolled_back(visit, start_server, tmp_path):
    url = start_server(*KEYS)
    old = ok(url, "PUT", "/plugins/mine", (BUILT_INS / "ban.wasm").read_bytes())["digest"]
    page = visit(url, key="admin")
    note, roll_back = page.locator("#plugins .note"), page.get_by_role("button", name="Roll back mine")
    expect(page.get_by_role("button", name="Remove mine")).to_be_visible()
    expect(roll_back).to_have_count(0)

    page.get_by_label("Wasm file").set_input_files(ROOT / "host/server/src/cli/bench/soak/rogue-filter.wasm")
    page.get_by_label("Name", exact=True).fill("mine")
    for act, outcome in [("fail", "on purpose"), ("encode", "Uploaded the filter mine")]:
        (tmp_path / f"{act}.json").write_text(json.dumps({"do": act}))
        page.get_by_label("Config file").set_input_files(tmp_path / f"{act}.json")
        page.get_by_role("button", name="Upload").click()
        answer(page, "Replace")
        expect(note).to_contain_text(outcome)
    assert ok(url, "GET", "/plugins/mine")["config"] == {"do": "encode"}

    roll_back.click()
    answer(page, "Roll back")
    expect(note).to_have_text(f"Rolled back mine to {old}.")
    expect(roll_back).to_have_count(0)
    assert ok(url, "GET", "/plugins/mine")["config"] == {}


def test_a_model_without_a_chat_template_is_sent_plain_text(visit, start_server):
    url = start_server(*KEYS, f"--model=base={WITHOUT_TEMPLATE}")
    for key in ["user", "admin"]:
        page = visit(url, key=key)
        page.get_by_label("Max tokens").fill("2")
        model, mode = page.locator("select[name=model]"), page.get_by_label("Send as")
        model.select_option("base")
        # The API key cannot read which models have a template, so the page finds out by trying.
        expect(mode).to_have_value("chat" if key == "user" else "text")
        note = run(page)[1]
        expect(note).to_contain_text("2 tokens from base")
        assert ("Sent as plain text" in note.text_content()) == (key == "user")
        model.select_option("s")
        expect(mode).to_have_value("chat")

    template = {"name": "jinja", "params": {"source": "{{ messages[0].content }}"}}
    ok(url, "PUT", "/models/templated", {"source": WITHOUT_TEMPLATE, "template": template})
    assert [model["has_chat_template"] for model in ok(url, "GET", "/status")["models"]] == [True, False, True]


def test_a_note_goes_when_it_is_no_longer_true(visit, url):
    ok(url, "POST", "/models/unload", {"model": "s"})
    page = visit(url, key="admin")
    note = page.locator("#models .note")
    page.get_by_role("button", name="Load s", exact=True).click()
    page.get_by_role("button", name="Unload s", exact=True).wait_for()
    expect(note).to_have_text("s is loaded.")
    ok(url, "POST", "/models/load", {"model": HOSTILE})
    expect(note).to_be_empty()

    page.get_by_role("button", name=f"Unload {HOSTILE}").click()
    expect(note).to_have_text(f"{HOSTILE} is unloaded.")
    ok(url, "POST", "/models/load", {"model": HOSTILE})
    expect(note).to_be_empty()


def test_run_starts_one_reply_and_escape_stops_it_from_anywhere(visit, url):
    page = visit(url, key="user")
    requests = []
    page.on("request", lambda request: request.method == "POST" and requests.append(request))
    reply, note = page.get_by_label("Reply"), page.locator("#playground .note")
    page.get_by_label("Send as").select_option("text")
    page.get_by_label("Prompt").fill("1, 2, 3,")
    page.get_by_label("Max tokens").fill("8000")
    for replies, elsewhere in enumerate([reply, page.get_by_role("heading", level=1)], start=1):
        page.get_by_role("button", name="Run").dblclick()
        page.get_by_label("Max tokens").press("Enter")
        page.keyboard.press("Control+Enter")
        expect(reply).to_contain_text("4, 5, 6")
        expect(note).to_have_text("Generating…")
        elsewhere.click()
        page.keyboard.press("Escape")
        expect(note).to_have_text("Stopped.")
        assert len(requests) == replies


def test_comments_in_a_stream_are_skipped(visit, url):
    page = visit(url, key="user")
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f": waiting\n\n:\n\n{route.fetch().text()}"))
    expect(run(page, "Regular expression", "yes|no")[1]).to_contain_text(re.compile("tokens? from s"))


def test_no_figure_is_hidden_at_any_width(visit, url):
    page = visit(url, key="admin")
    expect(row(page, "models", HOSTILE)).to_be_visible()
    find_hidden = """cells => cells.filter(cell => {
        cell.scrollIntoView({block: "center"});
        const box = cell.getBoundingClientRect(), scroller = cell.closest(".scroll");
        const isOnTop = x => cell.contains(document.elementFromPoint(x, box.top + box.height / 2));
        return scroller.scrollWidth > scroller.clientWidth || !isOnTop(box.left + 1) || !isOnTop(box.right - 1);
    }).map(cell => cell.outerHTML)"""
    for width in [320, 390, 780, 781, 960, 961, 1200, 1201, 1500]:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("tbody :is(th, td.number, .state, button:visible)").evaluate_all(find_hidden) == [], width
        figures = row(page, "plugins", "grammar").locator("td.number")
        assert len(set(figures.evaluate_all("cells => cells.map(cell => cell.offsetTop)"))) == 1, width
        # Each figure is labelled, by the table's header or else by itself.
        label = page.locator("#models td.number").first.evaluate("cell => getComputedStyle(cell, '::before').content")
        assert (label == '"Weights"') != page.get_by_role("columnheader", name="Weights").is_visible()


def test_names_that_share_a_copy_show_it(visit, start_server):
    # No request has named `twin` yet, so the server has not looked at its files.
    url = start_server(f"--model=twin={MODEL}")
    ok(url, "PUT", f"/models/{HOSTILE}", {"source": MODEL, "context_tokens": 64})
    ok(url, "PUT", "/models/other", {"source": MODEL, "dtype": "f16"})
    page = visit(url)
    expect(page.locator("#models .state")).to_have_text(["loaded", "loaded", "loaded", "unloaded"])
    expect(page.locator("#tiles .card").filter(has_text="Models loaded").locator("dd")).to_have_text(
        ["1", "for 3 of 4 names"]
    )
    expect(page.locator("#models .sharing")).to_have_text(
        ["shares one copy with twin and 1 other name", "shares one copy with s", "shares one copy with s", ""]
    )
    expect(page.locator("#models [data-label=Weights]")).to_have_text([re.compile("MiB"), "shared", "shared", "–"])

    page.get_by_role("button", name="Unload twin").click()
    expect(page.locator("#models .state")).to_have_text(["unloaded"] * 4)
