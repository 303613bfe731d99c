"""Product recommendations from a purchase log, as a Luigi graph of MapReduce steps."""

from typing import TYPE_CHECKING

import lazy_loader

import grms_luigi.compat.standard_argparse  # isort: skip
import grms_luigi.config.luigi_import  # noqa: F401
from grms_luigi.classics.tasks import CommonFriends, GroupTopN, InvertedIndex, MapSideJoin, WordCount
from grms_luigi.config.luigi_command import apply_command_defaults
from grms_luigi.errors import GrmsError
from grms_luigi.mapreduce.streaming.adapter import MRJobTask
from grms_luigi.tasks.save import (
    SaveAll,
    SaveBestSellers,
    SaveBuyAgain,
    SaveCategories,
    SaveSimilarItems,
    SaveToDB,
    SaveToFile,
)
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult
from grms_luigi.tasks.steps.goods_cooccurrence_list import GoodsCooccurrenceList
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix
from grms_luigi.tasks.steps.make_sum_for_multiplication import MakeSumForMultiplication
from grms_luigi.tasks.steps.multiply_goods_matrix_and_user_vector import MultiplyGoodsMatrixAndUserVector
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList
from grms_luigi.tasks.steps.user_buy_goods_vector import UserBuyGoodsVector

if TYPE_CHECKING:
    from grms_luigi.api import recommend

__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"api": ["recommend"]})  # api imports polars

__all__ = [
    "CommonFriends",
    "DuplicateDataForResult",
    "GoodsCooccurrenceList",
    "GoodsCooccurrenceMatrix",
    "GrmsError",
    "GroupTopN",
    "InvertedIndex",
    "MRJobTask",
    "MakeSumForMultiplication",
    "MapSideJoin",
    "MultiplyGoodsMatrixAndUserVector",
    "SaveAll",
    "SaveBestSellers",
    "SaveBuyAgain",
    "SaveCategories",
    "SaveSimilarItems",
    "SaveToDB",
    "SaveToFile",
    "UserBuyGoodsList",
    "UserBuyGoodsVector",
    "WordCount",
    "recommend",
]

apply_command_defaults()
