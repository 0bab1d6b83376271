"""Fixtures for real servers, and for apps on them."""

import gc
import os
import sys
from collections import defaultdict
from contextlib import ExitStack, chdir, contextmanager, nullcontext

import pytest

pytest.register_assert_rewrite(
    "tests.support", "tests.outputs.contents", "tests.jobs.clicks.world", "tests.jobs.clicks.judging.world"
)

from tests.support import App, Servers  # noqa: E402
from tests.support.app import BIN  # noqa: E402
from tests.support.forks import launchers  # noqa: E402
from tests.support.install import Installs  # noqa: E402
from tests.support.servers import QUICK_JAVA  # noqa: E402

# How many of a property test's seeds `make quick` and `make test` take. `make chaos` takes the rest.
_QUICK_SEEDS, _TEST_SEEDS = 1, 2
# The longest files, in the order to start them.
_LONGEST = (
    *("moving/test_killed", "moving/test_live", "local/test_demo", "chaos/", "promises/", "web/"),
    *("security/", "moving/", "runtime/test_dropped", "runtime/test_versions", "test_lowest"),
)
# The files that take the most time with no server.
_THOROUGH = {"answers", "backlog", "frames", "fuzz", "listing", "properties", "upgrade", "work"}
# The files that need servers have all begun by this share of a run.
_LIVE_SHARE = 0.8
_open_apps = []


def pytest_configure():
    for name in list(os.environ):
        if name.upper().startswith("ADFLOW_") and not name.startswith("ADFLOW_TEST_"):
            del os.environ[name]
    os.environ.setdefault("JAVA_TOOL_OPTIONS", QUICK_JAVA)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    _mark(items)
    yield  # pytest takes out the tests that this run leaves out.
    _put_in_order(items)
    # Each full collection would otherwise visit every module and every test.
    gc.freeze()


def _mark(items):
    """Mark what each run leaves out."""
    # A module that can start a server of its own counts as using one.
    starters = {"own_kafka", "own_mysql", "own_redis", "secured_kafka", "Command"}
    for item in items:
        if {"servers", "installs"} & set(item.fixturenames) or starters & vars(item.module).keys():
            item.add_marker("servers")
        if item.path.stem.removeprefix("test_") in _THOROUGH:
            item.add_marker("thorough")
        seed = item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0
        if seed >= _QUICK_SEEDS:
            item.add_marker("more_seeds")
        if seed >= item.get_closest_marker("seeds", pytest.mark.seeds(_TEST_SEEDS)).args[0]:
            item.add_marker("slow")


def _rank(item):
    name = item.nodeid.removeprefix("tests/")
    return next((rank for rank, start in enumerate(_LONGEST) if name.startswith(start)), len(_LONGEST))


def _put_in_order(items):
    """Mix the files that mostly wait for servers with those that only compute, so that no core is idle.

    Of each kind the longest come first, and the waiting ones end early, so that the processes end together.
    """
    files = defaultdict(list)
    for item in sorted(items, key=_rank):
        files[item.path].append(item)
    live = [path for path, tests in files.items() if any(t.get_closest_marker("servers") for t in tests)]
    others = [path for path in files if path not in live]
    turns = {path: number / len(others) for number, path in enumerate(others)}
    turns |= {path: _LIVE_SHARE * number / len(live) for number, path in enumerate(live)}
    items.sort(key=lambda item: turns[item.path])


def pytest_sessionfinish(session):
    """In CI a skipped test fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped") and not session.exitstatus:
        reporter.write_line("\nA test was skipped, which CI does not allow.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for worker in (worker for app in _open_apps for worker in app.workers):
            report.sections.append((f"end of {worker.log_file}", worker.log[-6000:]))
    return report


@pytest.fixture(scope="session", autouse=True)
def _away_from_dotenv(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers")) as servers:
        yield servers


@pytest.fixture(scope="session")
def kafka(servers):
    return servers.kafka


@pytest.fixture(scope="session")
def redis_url(servers):
    return servers.redis_url


@pytest.fixture(scope="session")
def mysql_url(servers):
    return servers.mysql_url


@pytest.fixture(scope="session")
def installs(tmp_path_factory):
    return Installs(tmp_path_factory.mktemp("installs"))


@pytest.fixture(scope="session")
def programs():
    """The folder of an app's `adflow` and `faust`. Only on Linux is a fork safe after those imports."""
    with launchers() if sys.platform == "linux" else nullcontext(BIN) as folder:
        yield folder


@contextmanager
def _app_factory(servers, programs, tmp_path_factory):
    with ExitStack() as apps:

        def make(**settings):
            """An App on the shared servers, unless `kafka`, `redis_url` or `mysql_url` is given (or None)."""
            for name in ("kafka", "redis_url", "mysql_url"):
                if name not in settings:
                    settings[name] = getattr(servers, name)
            app = apps.enter_context(App(tmp_path_factory.mktemp("app"), **settings))
            app.bin = programs
            _open_apps.append(app)
            apps.callback(_open_apps.remove, app)
            return app

        yield make


@pytest.fixture
def make_app(servers, programs, tmp_path_factory):
    with _app_factory(servers, programs, tmp_path_factory) as make:
        yield make


@pytest.fixture(scope="module")
def make_module_app(servers, programs, tmp_path_factory):
    with _app_factory(servers, programs, tmp_path_factory) as make:
        yield make


@pytest.fixture
def app(make_app):
    return make_app()
