"""Schemathesis sends what the OpenAPI document allows, and what it does not."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serve.servers import HI, until

schemathesis = pytest.importorskip("schemathesis")

ROUTES = ["/inference", "/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def test_the_document_states_the_real_errors(document):
    for route in ROUTES:
        responses = document["paths"][route]["post"]["responses"]
        assert set(responses) == {"200", "4XX", "5XX"}
        assert responses["4XX"]["content"]["application/json"]["schema"]["required"] == ["error"]


@pytest.mark.slow
@pytest.mark.parametrize("route", [*ROUTES, "/v1/models/{name}"])
def test_no_request_gets_a_500(server, document, route):
    from schemathesis.checks import not_a_server_error
    from schemathesis.specs.openapi.checks import (
        content_type_conformance,
        response_schema_conformance,
    )

    checks = [not_a_server_error, content_type_conformance, response_schema_conformance]
    operation = schemathesis.openapi.from_dict(document)[route][
        "POST" if route in ROUTES else "GET"
    ]
    modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]
    statuses = set()

    @settings(max_examples=100)
    @given(st.one_of(modes), st.booleans(), st.integers(0, 3), st.randoms())
    def check(case, plausible, kept, random):
        if plausible and isinstance(case.body, dict):  # or few would get as far as the engine
            case.body.pop("model", None)
            options = sorted(case.body.keys() - {"prompt", "messages", "tokens"})
            for name in random.sample(options, max(len(options) - kept, 0)):
                del case.body[name]
            if case.body.get("prompt") in ("", []):
                case.body["prompt"] = "a"
            if "messages" in case.body:
                case.body["messages"] = HI
                case.body.pop("prompt", None)
        response = case.call(base_url=server.url, proxies={"http": "", "all": ""})
        case.validate_response(response, checks=checks)
        statuses.add(response.status_code)

    check()
    assert statuses >= ({200, 400} if route in ROUTES else {404})
    until(server.idle)
