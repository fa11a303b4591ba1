import http.client
import re
import signal
import socket

import psutil
from console_lab import folder, prepare
from harness import wait_until

CONFIG = """
done, running = chain("<script>done", "running")
done.add_alias("<img>").set_vis_name("<u>")
tk.register_output("result", Watchful(running.out).out)
"""
RECIPE = """
import threading

class Watchful(Step):
    def update(self):
        self.check()

    def path_available(self, path):
        self.check()
        return super().path_available(path)

    def check(self):
        if threading.current_thread() is not threading.main_thread():
            note("a hook ran in another thread")

    def run(self):
        write(self.out)
"""


class Browser:
    def __init__(self, server):
        found = wait_until(lambda: re.search(r"http://127\.0\.0\.1:(\d+)/\?token=(\S+)\n", server.output))
        self.port, self.token = int(found[1]), found[2]

    def request(self, target):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET", target)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def page(self, path):
        status, text = self.request(f"{path}?token={self.token}")
        assert status == 200
        return text

    def crawl(self):
        pages, todo = {}, [f"/?token={self.token}"]
        while todo:
            if (target := todo.pop()) not in pages:
                status, pages[target] = self.request(target)
                assert status == 200, target
                todo += re.findall(r'href="([^"]*)"', pages[target])
        return pages


def start(setup):
    prepare(setup, CONFIG, RECIPE)
    setup.write("block-running")
    manager = setup.start_manager("--http", 0)
    browser = Browser(manager)
    wait_until(lambda: "running" in setup.runs() and "running(1)" in browser.page("/"))
    return manager, browser


def test_the_managers_pages_show_states_arguments_and_logs_as_text(setup):
    manager, browser = start(setup)
    done = folder(setup, "<script>done").name
    assert done not in browser.page("/") and done in browser.page("/all") and done in browser.page("/vis/")
    info = browser.page(f"/info/lab/{done}")
    assert "log of &lt;script&gt;done" in info and "&#x27;&lt;script&gt;done&#x27;" in info and "&lt;img&gt;" in info
    pages = browser.crawl()
    assert len(pages) == 6
    assert not re.search("<script|<img|<u>", "".join(pages.values()))
    setup.write("go")
    assert manager.wait().count(browser.token) == 1
    assert setup.runs() == ["<script>done", "running"]


def test_the_pages_are_on_loopback_and_a_request_without_the_token_gets_nothing(setup):
    manager, browser = start(setup)
    listening = [one.laddr for one in psutil.Process(manager.pid).net_connections() if one.status == "LISTEN"]
    assert listening == [("127.0.0.1", browser.port)]
    for target in ("/", "/all", "/absent", "/?token=", "/?token=%C3%A4", f"/?token={browser.token[:-1]}"):
        assert browser.request(target) == (403, "")
    for path in ("/settings.py", "/info/../settings.py", "/info/lab/Absent.123"):
        assert browser.request(f"{path}?token={browser.token}")[0] == 404


def test_a_port_that_is_taken_is_reported_before_anything_runs(setup):
    prepare(setup)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output = setup.manager("--http", taken.getsockname()[1], status=1)
    assert "cannot be used" in output and "Traceback" not in output and not setup.runs()


def test_saved_jobs_are_shown_until_ctrl_c_each_time_with_a_new_token(setup):
    prepare(setup)
    setup.manager()
    job, tokens = folder(setup, "b"), set()
    for _ in range(2):
        server = setup.start("shortcut", "show_jobs_in_webserver", "--port", 0, "--job", job)
        browser = Browser(server)
        assert "finished(1)" in browser.page("/all") and "log of b" in browser.page(f"/info/lab/{job.name}")
        tokens.add(browser.token)
        server.process.send_signal(signal.SIGINT)
        server.wait()
    assert len(tokens) == 2
