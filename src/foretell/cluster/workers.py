"""A batch job over Ray Data."""

import json
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from foretell.cluster.session import Cluster
from foretell.core.errors import explained
from foretell.prompts.rows import ApiRequest, Row

Answer = Callable[[Iterable[Row]], Generator[dict[str, Any], None, None]]

_BLOCK_ROWS = 32


class _Worker:
    """Rows and answers travel as JSON text, since their fields have no fixed types."""

    def __init__(self, start: Callable[[], Answer]) -> None:
        self._answer = start()

    def __call__(self, block: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
        rows = map(_decoded, block["item"])
        return {"item": [json.dumps(answer) for answer in self._answer(rows)]}


def _decoded(text: str) -> Row:
    fields = json.loads(text)
    return Row(**fields | {"request": fields["request"] and ApiRequest(*fields["request"])})


def answer_on_cluster(
    cluster: Cluster, start: Callable[[], Answer], rows: Sequence[Row]
) -> Generator[dict[str, Any], None, None]:
    """Each replica calls `start` once. Answers come as their blocks finish, in any order."""
    with cluster.joined(), explained("the Ray job failed"):
        from ray import data

        data.DataContext.get_current().enable_progress_bars = False
        blocks = min(len(rows), max(cluster.replicas, math.ceil(len(rows) / _BLOCK_ROWS)))
        items = data.from_items(
            [json.dumps(asdict(replace(row, earlier=None))) for row in rows],
            override_num_blocks=blocks,
        )
        answers = items.map_batches(
            _Worker,
            fn_constructor_args=(start,),
            compute=data.ActorPoolStrategy(size=cluster.replicas),
            batch_size=None,
            num_cpus=cluster.cpus,
            num_gpus=cluster.gpus,
        )
        for answer in answers.iter_rows():
            yield json.loads(answer["item"])
