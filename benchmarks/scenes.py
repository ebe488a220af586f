"""MiniBOF list search among 1 M and 10 M pictures, on one core: python -m benchmarks.scenes STORE SET

STORE holds a few thousand real photos, and SET comes from datasets.edited_copies on them. It needs 4 GB of memory,
and as much in the temporary folder.

Distractors are made from the store's bags. Each is as long as a real bag and takes each entry from the same rank of
a real bag: half the time from one of four that it favours, so that words keep their company, and otherwise from any.
They go through the product's own learning and filing. The larger size adds list entries drawn from the distractors'
own, list by list, so that its cells fill alike.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import numpy as np
from numpy.typing import NDArray

import smallobjdb
from benchmarks.measurement import print_metrics
from smallobjdb.evaluation.bof import ExactBof, select_top_indices
from smallobjdb.evaluation.scene_sets import read_labelled_queries
from smallobjdb.evaluation.scenes import encode_batch_queries
from smallobjdb.evaluation.temporary_store import create_temporary_store, measure_posting_bytes
from smallobjdb.index.minibof import encoding, layout
from smallobjdb.index.minibof import writer as minibof_writer
from smallobjdb.index.minibof.bags import BAG_LENGTH, EMPTY, Bags, read_bags
from smallobjdb.index.minibof.reader import ProbeOptions, search_lists
from smallobjdb.index.minibof.words import Queries
from smallobjdb.index.segments import Segment
from smallobjdb.search.scenes.similar import PROBE_OPTIONS, SHORTLIST_SIZE
from smallobjdb.storage.store import Store
from smallobjdb.threads import limit_blas_threads

FAVOURED = 4
STEP = 8192
DRAWN_FROM = 1 << 17  # distractors whose entries are drawn for the larger size


def add_distractor_bags(real: Bags, count: int, random: np.random.Generator) -> Bags:
    """`count` bags, the real ones first."""
    bags, full = np.empty((count, BAG_LENGTH), np.uint32), real[real[:, -1] != EMPTY]
    bags[: len(real)] = real
    for first in range(len(real), count, STEP):
        part = bags[first : first + STEP]
        parents = random.integers(len(full), size=part.shape, dtype=np.int32)
        parents[:, ::2] = np.tile(parents[:, :FAVOURED], BAG_LENGTH // 2 // FAVOURED)
        part[:] = full.take(parents * BAG_LENGTH + np.arange(BAG_LENGTH, dtype=np.int32))
        part[real[random.integers(len(real), size=len(part))] == EMPTY] = EMPTY
    return bags


def grow_store(store: Store, sample: Bags, count: int, random: np.random.Generator) -> None:
    """Add segments until the lists hold `count` pictures."""
    with store.read() as snapshot:
        manifest, minibofs = layout.SPACES.read_manifest(snapshot), snapshot.settings.minibofs
        codebook = layout.read_codebook(snapshot, manifest.quantiser, minibofs)
    model = encoding.encode_bags(np.arange(len(sample)), sample, codebook)
    while manifest.end < count:
        ids = np.arange(manifest.end, min(count, manifest.end + minibof_writer.compute_max_span(minibofs)))
        drawn = random.integers(len(sample), size=(len(ids), minibofs)) * minibofs + np.arange(minibofs)
        codes = layout.Codes(ids, model.cells.take(drawn), model.signatures.reshape(-1, 2).take(drawn, axis=0))
        manifest.segments.append(
            Segment(manifest.allocate_id(), manifest.quantiser, manifest.end, manifest.end + len(ids), len(ids))
        )
        with store.write() as transaction:
            layout.write_segment(transaction, manifest.segments[-1].id, codes, codebook.cells)
            layout.SPACES.publish_manifest(transaction, manifest)
            transaction.header.next_picture = transaction.header.pictures = manifest.end


def time_search(
    search: Callable[[Queries], tuple[NDArray[np.int64], int]], queries: Queries, originals: list[int]
) -> dict[str, float]:
    seconds, recalled, visits = [], [], []
    for query, original in zip(queries, originals, strict=True):
        start_time = time.perf_counter()
        pictures, visited = search(query[None])
        seconds.append(time.perf_counter() - start_time)
        recalled.append(int(original in pictures))
        visits.append(visited)
    return {
        "ms": round(1e3 * median(seconds), 2),
        "visited": round(mean(visits)),
        "shortlisted": round(mean(recalled), 3),
    }


@limit_blas_threads()
def time_lists(
    store: Store, queries: Queries, originals: list[int], max_count: int, reach: ProbeOptions
) -> dict[str, float]:
    with store.read() as snapshot:

        def search(query: Queries) -> tuple[NDArray[np.int64], int]:
            candidates = search_lists(snapshot, query, max_count, reach)
            return candidates.pictures, candidates.visited

        time_search(search, queries, originals)  # warms the lists
        figures, size, pictures = (
            time_search(search, queries, originals),
            measure_posting_bytes(snapshot),
            snapshot.header.pictures,
        )
        per_entry = round(size / pictures / snapshot.settings.minibofs, 2)
        return {"pictures": pictures, **figures, "list_gb": round(size / 1e9, 3), "bytes_per_entry": per_entry}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("set", type=Path)
    parser.add_argument("--pictures", type=int, default=1_000_000, help="the smaller size; the other is ten times it")
    parser.add_argument("--minibofs", type=int, default=8)
    parser.add_argument("--queries", type=int, default=200)
    args, random = parser.parse_args(), np.random.default_rng(0)
    with smallobjdb.open(args.store) as archive, archive._shards.read() as view:
        questions = read_labelled_queries(view, args.set.absolute())[: args.queries]
        queries = encode_batch_queries(archive, view, [question.line for question in questions])
        real = view.call_primary_shard(read_bags, np.arange(view.headers[0].next_picture))
    originals, bags = [min(q.relevant_ids) for q in questions], add_distractor_bags(real, args.pictures, random)

    exact = ExactBof(bags, encoding.compute_word_weights(bags)[0])

    def search_exhaustively(query: Queries) -> tuple[NDArray[np.int64], int]:
        scores, visited = exact.score_pictures(query[:, :1])
        return select_top_indices(scores, SHORTLIST_SIZE), visited

    search_exhaustively(queries[:1])
    reference = time_search(search_exhaustively, queries, originals)
    print_metrics(method="exact BOF", pictures=len(bags), **reference, list_gb=round(exact.byte_count / 1e9, 3))
    with create_temporary_store(bags, args.minibofs) as store:
        method, figures = (
            f"MiniBOF, m = {args.minibofs}",
            time_lists(store, queries, originals, SHORTLIST_SIZE, ProbeOptions()),
        )
        print_metrics(method=method, **figures, times_as_fast=round(reference["ms"] / figures["ms"], 1))
        print_metrics(
            method=f"{method}, as far as `similar` reads",
            **time_lists(store, queries, originals, SHORTLIST_SIZE, PROBE_OPTIONS),
        )
        grow_store(store, bags[len(real) :][:DRAWN_FROM], 10 * args.pictures, random)
        print_metrics(method=method, **time_lists(store, queries, originals, SHORTLIST_SIZE, ProbeOptions()))


if __name__ == "__main__":
    main()
