"""The default embedding: principal components that do not follow the cells' depth."""

from gpunorm.embedding.fit import embed
from gpunorm.embedding.result import Embedding

__all__ = ["Embedding", "embed"]
