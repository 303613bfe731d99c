"""All the steps and auxiliary tasks, in topological order.

1 baskets ─┬─ 2 pairs ── 3 matrix ─┬─ 5 partial scores ── 6 sums ─┬─ 7 lists
           ├─ 4 vectors ───────────┘                              │
           └──────────────────────────────────────────────────────┘
"""

from grms_luigi.tasks.goods_catalogue import GoodsCatalogue, GoodsForecast
from grms_luigi.tasks.goods_features import GoodsFeatures
from grms_luigi.tasks.item_lists import ITEM_LIST_STEPS
from grms_luigi.tasks.rerankers import BuyAgainReranker, PersonalReranker
from grms_luigi.tasks.step import AnyStep
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult
from grms_luigi.tasks.steps.goods_cooccurrence_list import GoodsCooccurrenceList
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix
from grms_luigi.tasks.steps.make_sum_for_multiplication import MakeSumForMultiplication
from grms_luigi.tasks.steps.multiply_goods_matrix_and_user_vector import MultiplyGoodsMatrixAndUserVector
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList
from grms_luigi.tasks.steps.user_buy_goods_vector import UserBuyGoodsVector

_STEP_CLASSES: tuple[type[AnyStep], ...] = (
    UserBuyGoodsList,
    GoodsCatalogue,
    GoodsForecast,
    GoodsFeatures,
    GoodsCooccurrenceList,
    GoodsCooccurrenceMatrix,
    UserBuyGoodsVector,
    PersonalReranker,
    MultiplyGoodsMatrixAndUserVector,
    MakeSumForMultiplication,
    DuplicateDataForResult,
    BuyAgainReranker,
    *ITEM_LIST_STEPS,
)
STEPS = {step_class.__name__: step_class for step_class in _STEP_CLASSES}
NUMBERED_STEPS = {step_class.number: step_class for step_class in _STEP_CLASSES if step_class.number}
