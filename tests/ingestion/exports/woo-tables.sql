CREATE TABLE wp_wc_customer_lookup (customer_id BIGINT UNSIGNED NOT NULL AUTO_INCREMENT PRIMARY KEY, user_id BIGINT UNSIGNED, email VARCHAR(100));
INSERT INTO wp_wc_customer_lookup VALUES (1, 2, 'a@example.com'), (2, 7, 'b@example.com'), (3, NULL, 'c@example.com');
CREATE TABLE wp_wc_order_stats (order_id BIGINT UNSIGNED NOT NULL PRIMARY KEY, parent_id BIGINT UNSIGNED NOT NULL, date_created DATETIME NOT NULL, date_created_gmt DATETIME NOT NULL, status VARCHAR(200) NOT NULL, customer_id BIGINT UNSIGNED NOT NULL);
INSERT INTO wp_wc_order_stats VALUES
(101, 0, '2026-03-01 11:00:00', '2026-03-01 10:00:00', 'wc-completed', 1),
(102, 0, '2026-03-02 11:00:00', '2026-03-02 10:00:00', 'wc-completed', 2),
(103, 102, '2026-03-03 11:00:00', '2026-03-03 10:00:00', 'wc-completed', 2),
(104, 0, '2026-03-04 11:00:00', '2026-03-04 10:00:00', 'wc-processing', 3),
(105, 0, '2026-03-05 11:00:00', '2026-03-05 10:00:00', 'wc-cancelled', 1),
(106, 0, '2026-03-06 11:00:00', '2026-03-06 10:00:00', 'wc-refunded', 2),
(107, 106, '2026-03-07 11:00:00', '2026-03-07 10:00:00', 'wc-completed', 2);
CREATE TABLE wp_wc_order_product_lookup (order_item_id BIGINT UNSIGNED NOT NULL PRIMARY KEY, order_id BIGINT UNSIGNED NOT NULL, product_id BIGINT UNSIGNED NOT NULL, variation_id BIGINT UNSIGNED NOT NULL, customer_id BIGINT UNSIGNED, date_created DATETIME NOT NULL, product_qty INT NOT NULL, product_net_revenue DOUBLE NOT NULL DEFAULT 0);
INSERT INTO wp_wc_order_product_lookup (order_item_id, order_id, product_id, variation_id, customer_id, date_created, product_qty) VALUES
(1, 101, 11, 0, 1, '2026-03-01 11:00:00', 1),
(2, 101, 20, 21, 1, '2026-03-01 11:00:00', 1),
(3, 102, 11, 0, 2, '2026-03-02 11:00:00', 1),
(4, 102, 12, 0, 2, '2026-03-02 11:00:00', 1),
(5, 103, 12, 0, 2, '2026-03-03 11:00:00', -1),
(6, 104, 12, 0, 3, '2026-03-04 11:00:00', 1),
(7, 105, 12, 0, 1, '2026-03-05 11:00:00', 1),
(8, 106, 11, 0, 2, '2026-03-06 11:00:00', 1),
(9, 107, 11, 0, 2, '2026-03-07 11:00:00', -1);
