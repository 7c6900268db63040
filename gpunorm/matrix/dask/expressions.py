"""Under `array.query-planning`, a Dask array is an expression, whose keys change as it is planned.

gpunorm works on plain graphs, and converts on the way in and out.
"""

from typing import Any

from dask.array.core import Array
from dask.core import flatten


def as_graph(array: Any) -> Array:
    if isinstance(array, Array):
        return array
    planned = array.optimize()
    name = next(flatten(planned.__dask_keys__()))[0]
    return Array(dict(planned.__dask_graph__()), name, planned.chunks, meta=array._meta)


def like(given: Any, result: Array) -> Any:
    """The result as the kind of array that was given."""
    if isinstance(given, Array):
        return result
    from_graph, keys = given.__dask_postpersist__()[0], list(flatten(result.__dask_keys__()))
    return from_graph(dict(result.dask), result._meta, result.chunks, keys, "gpunorm")
