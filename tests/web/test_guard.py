import pytest

from adflow.errors import UserError
from adflow.settings import Settings
from adflow.web.guard import check_bind


@pytest.mark.parametrize("bind", ["0.0.0.0", "::", "", "192.0.2.1", "adflow.example"])
def test_any_address_but_loopback_needs_a_token(bind):
    with pytest.raises(UserError, match="ADFLOW_API_TOKEN"):
        check_bind(Settings(), bind)
    check_bind(Settings(api_token="a-token-for-the-test"), bind)


def test_a_worker_with_no_token_refuses_to_listen_on_every_address(make_traffic):
    worker = make_traffic().app.worker("--web-bind", "0.0.0.0", wait=False)
    assert worker.wait() == 1
    assert "ADFLOW_API_TOKEN" in worker.log
    assert "Traceback" not in worker.log
