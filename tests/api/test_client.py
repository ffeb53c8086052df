import asyncio
import socket

import httpx
import numpy as np
import pytest

from rankd import AsyncClient, Client, InvalidRequest, NotFound, RankdError, Unavailable
from tests.processes import service


@pytest.fixture(scope="module")
def url(site, tmp_path_factory):
    with service(models=site.models, store=tmp_path_factory.mktemp("c") / "s.sqlite", api_keys="all,few:rank") as http:
        yield str(http.base_url)


def test_both_clients_rank_write_and_read(url):
    async def later():
        async with AsyncClient(url, "all") as client:
            await client.put_items([{"id": "..", "features": {"words": 3}}], patch=True)
            return await client.rank([np.int64(2**60 + 1), ".."], user_id="a/b?", timestamp=1), await client.get_item(
                ".."
            )

    with Client(url, "all") as client:
        assert client.put_items([{"id": "..", "features": {"section": "sport"}}]).stored == 1
        assert client.send_events([{"type": "click", "user_id": "a/b?", "item_id": 7}]).stored == 1
        ranking, item = asyncio.run(later())
        assert item.features == {"section": "sport", "words": 3}
        assert client.rank([2**60 + 1, ".."], user_id="a/b?", timestamp=1).items == ranking.items
        assert (
            client.get_user("a/b?").history
            == client.rank([1], user_id="a/b?", explain=True).explain.histories["click"]
            == ["7"]
        )
        assert client.rank([1], request_id=0).request_id == 0
        client.delete_user("a/b?")
        with pytest.raises(NotFound):
            client.get_user("a/b?")
        with pytest.raises(InvalidRequest, match=r"^top_k: Input"):
            client.rank([1], top_k=0)
    with Client(url, "few") as client, pytest.raises(RankdError, match='lacks the scope "admin"'):
        client.rank([1], explain=True)


def test_a_retry_after_a_lost_reply_counts_once(url):
    def lose_the_first_reply(reply):
        if not lost:
            lost.append(reply)
            raise httpx.ReadError("lost")

    lost = []
    with Client(url, "all", event_hooks={"response": [lose_the_first_reply]}) as client:
        assert client.send_events([{"type": "click", "user_id": "r", "item_id": "a"}]).duplicates == 1
        assert client.get_user("r").history == ["a"]


def test_a_service_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = Client(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05, retries=1)
        with client, pytest.raises(Unavailable, match="2 tries: ReadTimeout"):
            client.rank([1])
