"""What is particular to a vendor's export. Each row cites its source."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from grms_luigi.ingestion.schema.column_names import normalize_column_name


@dataclass(frozen=True)
class Vendor:
    """Column names are in the form that `normalize_column_name` returns."""

    name: str
    signature: str  # the columns that identify the export; `a/b` is either column
    codes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # the word for each code, by column
    columns: Mapping[str, str] = field(default_factory=dict)  # the role of a column whose name does not tell it
    column_order: str = ""  # consecutive columns of an export whose header is translated; `_` is an unused one
    anchors: tuple[tuple[str, str], ...] = ()  # the columns of `column_order` that their values identify
    user_id_error: str | None = None  # why the export's user column must not key the lists by default

    def matches_header(self, names: set[str]) -> bool:
        return all(names.intersection(term.split("/")) for term in self.signature.split())


# The product types of WooCommerce and Magento, which are no categories.
PRODUCT_TYPE_PATTERN = r"^(simple|variable|variation|grouped|external|configurable|bundle|virtual|downloadable)\b"
# github.com/woocommerce/woocommerce, plugins/woocommerce/includes/export/class-wc-product-csv-exporter.php:
# get_default_column_names and get_column_value_published. Names are translated, and values are not.
WOOCOMMERCE_PRODUCTS = Vendor(
    "WooCommerce",
    "published isfeatured/visibilityincatalog",
    codes={"published": {"-1": "draft", "0": "private", "1": "published", "2": "pending"}},
    column_order=f"name published _ visibility _ _ _ _ tax _ instock stock _ backorders {'_ ' * 9} categories "
    f"{'_ ' * 5} parent",
    anchors=(("visibility", "visible catalog search hidden"), ("tax", "taxable shipping none")),
)
VENDORS = (
    WOOCOMMERCE_PRODUCTS,
    # The same repository, plugins/woocommerce/src/Admin/Overrides/Order.php: get_report_customer_id returns the
    # auto-increment key of wc_customer_lookup, whose column user_id is the WordPress user.
    Vendor(
        "WooCommerce",
        "orderitemid customerid productqty productnetrevenue",
        user_id_error="In WooCommerce's wc_order_product_lookup, customer_id is a key of wc_customer_lookup and not "
        "the WordPress user id. Join that table and select its user_id, as docs/products.md shows. To key the lists "
        "by customer_id anyway, set user-column=customer_id",
    ),
    # github.com/magento/magento2, app/code/Magento: Catalog/Model/Product/{Visibility,Attribute/Source/Status}.php,
    # and CatalogImportExport/Model/Export/Product.php, which exports `status` as `product_online`.
    Vendor(
        "Magento",
        "sku productonline/storeviewcode/configurablevariations",
        codes={
            "productonline": {"1": "enabled", "2": "disabled"},
            "visibility": {"1": "notvisibleindividually", "2": "catalog", "3": "search", "4": "catalogsearch"},
        },
    ),
    # github.com/PrestaShop/PrestaShop, install-dev/data/xml/order_state.xml: the default states, in order from 1.
    Vendor(
        "PrestaShop",
        "currentstate idorder/idcustomer/idorderdetail",
        codes={"currentstate": {"6": "canceled", "7": "refund", "8": "payment error"}},
    ),
    # github.com/magento/magento2, app/code/Magento/Sales/Api/Data/OrderItemInterface.php: an order line's columns.
    Vendor(
        "Magento order lines",
        "qtyordered parentitemid",
        columns={"parentitemid": "part_of", "itemid": "line_id", "producttype": "line_type"},
    ),
    # github.com/PrestaShop/PrestaShop, classes/order/OrderHistory.php subtracts both counts, as two roles are.
    Vendor(
        "PrestaShop order lines",
        "productquantityrefunded productquantityreturn",
        columns={"productquantityreturn": "withdrawn"},
    ),
)


def find_vendor_columns(header: Iterable[str]) -> dict[str, int]:
    """Return the column index of each role that a matching vendor assigns."""
    names = list(map(normalize_column_name, header))
    vendors = [vendor for vendor in VENDORS if vendor.matches_header(set(names))]
    return {role: names.index(name) for vendor in vendors for name, role in vendor.columns.items() if name in names}


def find_vendor(header: Iterable[str]) -> Vendor | None:
    names = set(map(normalize_column_name, header))
    return next((vendor for vendor in VENDORS if vendor.matches_header(names)), None)
