"""Detect copies of an image: re-encoded, resized, flipped, or rotated by a right angle.

An image's signature is its YCbCr thumbnail with 4:2:0 chroma subsampling, which JPEG compression hardly
changes. Model directories store signatures, so their definition must not change.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from plantcompress.data.storage import IndexArray

SignatureArray = NDArray[np.uint8]
"""One signature, as [SIGNATURE_BYTES], or several, as [count, SIGNATURE_BYTES]."""
FloatImages = NDArray[np.float32]
"""Shaped [count, height, width, channel]."""

THUMBNAIL_SIZE = 32
LUMA_SIZE = 16
CHROMA_SIZE = 8
SIGNATURE_BYTES = LUMA_SIZE**2 + 2 * CHROMA_SIZE**2

# Candidates are the nearest neighbors by the block means of a grid of this size.
GRID_SIZE = 4
NEIGHBOR_COUNT = 16
# The k-d tree's `eps`: it finds every neighbor within MAX_RMS_DIFFERENCE / (1 + eps), and most beyond.
SEARCH_TOLERANCE = 3.0
# Limits on the RMS difference of two copies: in 8-bit levels, and relative to the contrast.
MAX_RMS_DIFFERENCE = 6.0
MAX_RELATIVE_RMS_DIFFERENCE = 0.25
# Compression and resampling change the whole image, whereas another leaf on the same background changes one
# region. So no 2 x 2 window may differ by more than this many levels plus this multiple of the median window.
MAX_LOCAL_DIFFERENCE = 4.0
MAX_LOCAL_TO_MEDIAN_RATIO = 3.0
CHUNK_SIZE = 1024


def compute_signature(image: Image.Image) -> SignatureArray:
    """Return the signature of an RGB `image`: its luma plane, then its interleaved chroma planes."""
    thumbnail = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR).convert("YCbCr")
    luma = np.asarray(thumbnail.reduce(THUMBNAIL_SIZE // LUMA_SIZE))[..., 0]
    chroma = np.asarray(thumbnail.reduce(THUMBNAIL_SIZE // CHROMA_SIZE))[..., 1:]
    return np.concatenate([luma.ravel(), chroma.ravel()])


def find_near_duplicate_pairs(signatures: SignatureArray) -> IndexArray:
    """Return the distinct index pairs of `signatures` that show the same image, as [pair_count, 2]."""
    features = _compute_invariant_features(signatures)
    pairs = np.unique(np.sort(_find_candidate_pairs(features, features)), axis=0)
    return _verify_pairs(signatures, signatures, pairs[pairs[:, 0] != pairs[:, 1]])


def match_signatures(queries: SignatureArray, references: SignatureArray) -> IndexArray:
    """Return the pairs (query index, reference index) that show the same image, as [pair_count, 2]."""
    if len(queries) == 0:
        return np.empty((0, 2), np.int64)
    pairs = _find_candidate_pairs(
        _compute_invariant_features(queries), _compute_invariant_features(references)
    )
    return _verify_pairs(queries, references, pairs)


def find_equal_pairs(values: NDArray[np.generic], indices: IndexArray) -> IndexArray:
    """Pair each of `indices` with the first of them that has the same value, as [pair_count, 2]."""
    _, first_occurrences, inverse = np.unique(values[indices], return_index=True, return_inverse=True)
    pairs = np.stack([indices[first_occurrences[inverse]], indices], axis=1)
    return np.asarray(pairs[pairs[:, 0] != pairs[:, 1]])


def find_connected_components(node_count: int, edges: IndexArray) -> IndexArray:
    """Return, for each node, the lowest node index in its component. `edges` is [edge_count, 2]."""
    if len(edges) == 0:
        return np.arange(node_count)
    from scipy.sparse import coo_array, csgraph

    weights = np.ones(len(edges), bool)
    graph = coo_array((weights, (edges[:, 0], edges[:, 1])), shape=(node_count, node_count))
    _, component_ids = csgraph.connected_components(graph, directed=False)
    _, first_nodes = np.unique(component_ids, return_index=True)
    return np.asarray(first_nodes[component_ids])


def _split_into_chunks[T: np.generic](rows: NDArray[T]) -> list[NDArray[T]]:
    return np.array_split(rows, len(rows) // CHUNK_SIZE + 1)


def _expand_signatures(signatures: SignatureArray) -> FloatImages:
    """Return the YCbCr images of `signatures`, as [count, LUMA_SIZE, LUMA_SIZE, 3]."""
    luma = signatures[:, : LUMA_SIZE**2].reshape(-1, LUMA_SIZE, LUMA_SIZE, 1)
    chroma = signatures[:, LUMA_SIZE**2 :].reshape(-1, CHROMA_SIZE, CHROMA_SIZE, 2)
    factor = LUMA_SIZE // CHROMA_SIZE
    chroma = chroma.repeat(factor, axis=1).repeat(factor, axis=2)
    return np.concatenate([luma, chroma], axis=3).astype(np.float32)


def _list_orientations[T: np.generic](images: NDArray[T]) -> list[NDArray[T]]:
    """Return the 8 flips and right-angle rotations of `images`, shaped [count, height, width, ...]."""
    return [np.rot90(view, turns, axes=(1, 2)) for view in (images, images[:, :, ::-1]) for turns in range(4)]


def _compute_invariant_features(signatures: SignatureArray) -> NDArray[np.float32]:
    """Return features that no orientation changes, as [count, 3 * GRID_SIZE**2].

    They are block means, sorted within each set of blocks that flips and rotations permute. The Euclidean
    distance of two images' features is a lower bound of their RMS difference in every orientation.
    """
    block_count = GRID_SIZE**2
    block_size = LUMA_SIZE // GRID_SIZE
    block_indices = np.arange(block_count).reshape(1, GRID_SIZE, GRID_SIZE)
    orbit_ids = np.min(_list_orientations(block_indices), axis=0).ravel()
    feature_chunks = []
    for chunk in _split_into_chunks(signatures):
        blocks = _expand_signatures(chunk).reshape(-1, GRID_SIZE, block_size, GRID_SIZE, block_size, 3)
        means = blocks.mean(axis=2).mean(axis=3).reshape(-1, block_count, 3)
        orbits = [np.sort(means[:, orbit_ids == orbit_id], axis=1) for orbit_id in np.unique(orbit_ids)]
        feature_chunks.append(np.concatenate(orbits, axis=1).reshape(-1, 3 * block_count))
    return np.concatenate(feature_chunks) / np.float32(GRID_SIZE)


def _find_candidate_pairs(queries: NDArray[np.float32], references: NDArray[np.float32]) -> IndexArray:
    """Pair each row of the features `queries` with its nearest rows of `references`, as [pair_count, 2]."""
    from scipy.spatial import KDTree

    _, neighbors = KDTree(references).query(
        queries, k=NEIGHBOR_COUNT, eps=SEARCH_TOLERANCE, distance_upper_bound=MAX_RMS_DIFFERENCE, workers=-1
    )
    # A missing neighbor has the index `len(references)`.
    query_indices, ranks = np.nonzero(neighbors < len(references))
    return np.stack([query_indices, neighbors[query_indices, ranks]], axis=1)


def _verify_pairs(queries: SignatureArray, references: SignatureArray, pairs: IndexArray) -> IndexArray:
    """Return the `pairs` (query index, reference index) whose signatures are copies."""
    is_copy = [
        _compare_images(_expand_signatures(queries[chunk[:, 0]]), _expand_signatures(references[chunk[:, 1]]))
        for chunk in _split_into_chunks(pairs)
    ]
    return pairs[np.concatenate(is_copy)]


def _compare_images(first: FloatImages, second: FloatImages) -> NDArray[np.bool_]:
    """Return whether `first[i]` is a copy of `second[i]` in any orientation, for each i."""
    contrast = np.sqrt(first.var(axis=(1, 2)).sum(axis=1))
    max_rms_difference = np.minimum(MAX_RMS_DIFFERENCE, MAX_RELATIVE_RMS_DIFFERENCE * contrast)
    is_copy = np.zeros(len(first), bool)
    for oriented in _list_orientations(second):
        differences = first - oriented
        rms_difference = np.sqrt(np.square(differences).sum(axis=(1, 2, 3))) / LUMA_SIZE
        close_indices = np.flatnonzero(rms_difference <= max_rms_difference)
        if len(close_indices) > 0:
            is_copy[close_indices] |= _is_evenly_spread(differences[close_indices])
    return is_copy


def _is_evenly_spread(differences: FloatImages) -> NDArray[np.bool_]:
    """Return whether each image of `differences` is free of local peaks, ignoring a uniform offset."""
    centered = differences - np.median(differences, axis=(1, 2), keepdims=True)
    squared = np.square(centered).sum(axis=3)
    windows = np.lib.stride_tricks.sliding_window_view(squared, (2, 2), axis=(1, 2))
    window_rms = np.sqrt(windows.mean(axis=(3, 4)))
    limit = MAX_LOCAL_DIFFERENCE + MAX_LOCAL_TO_MEDIAN_RATIO * np.median(window_rms, axis=(1, 2))
    return np.asarray(window_rms.max(axis=(1, 2)) <= limit)
