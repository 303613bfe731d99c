"""Items as TF-IDF vectors of tokens, such as the words of their names."""

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import CsrMatrix, compute_offsets

UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}ー]"  # of scripts without spaces between words
TOKEN_PATTERN = rf"{UNSPACED_CHARACTER}+|[[\p{{L}}\p{{M}}\p{{N}}]--{UNSPACED_CHARACTER}]+"
IGNORED_CHARACTER = r"[\u0300-\u036f\ufe00-\ufe0f'’]"  # accents, variation selectors and apostrophes


def tokenize_names(names: pl.Series) -> pl.DataFrame:
    """Return the distinct rows of `item`, an index into `names`, and `token`.

    A token is a word without case and accents, or a character bigram in a script without spaces, such as Chinese.
    """
    text = pl.col("name").str.normalize("NFKD").str.to_uppercase().str.to_lowercase()  # via upper case, ß becomes ss
    text = text.str.replace_all(IGNORED_CHARACTER, "").str.normalize("NFC")
    items = names.cast(pl.String).to_frame("name").with_row_index("item")
    words = items.select(pl.col("item").cast(pl.UInt32), token=text.str.extract_all(TOKEN_PATTERN))
    words = words.explode("token", empty_as_null=False).drop_nulls()

    token = pl.col("token")
    is_unspaced = token.str.contains(UNSPACED_CHARACTER) & (token.str.len_chars() > 2)
    bigrams = words.filter(is_unspaced).with_columns(offset=pl.int_ranges(token.str.len_chars() - 1))
    bigrams = bigrams.explode("offset", empty_as_null=False).select("item", token.str.slice(pl.col("offset"), 2))
    return pl.concat([words.filter(~is_unspaced), bigrams]).unique().sort("item", "token")


def build_token_matrix(tokens: pl.DataFrame, item_count: int) -> CsrMatrix:
    """Return a row of IDF weights with unit L2 norm for each item, given distinct rows of `item` and `token`.

    A token's column is its rank among the sorted tokens. Null tokens are ignored, and an item may have an empty row.
    """
    entries = tokens.drop_nulls("token").select("item", column=pl.col("token").rank("dense") - 1).sort("item", "column")
    items = entries["item"].cast(pl.UInt32).to_numpy()
    columns = entries["column"].cast(pl.UInt32).to_numpy(writable=True)
    row_lengths = np.bincount(items, minlength=item_count)
    weights = 1 + np.log(np.count_nonzero(row_lengths) / np.bincount(columns)[columns])
    weights /= np.sqrt(np.bincount(items, weights**2))[items]
    return CsrMatrix(compute_offsets(row_lengths), columns, weights.astype(np.float32))
