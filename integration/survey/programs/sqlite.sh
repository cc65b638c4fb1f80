# SQLite
# executables: sqlite3
sqlite3 :memory: "CREATE TABLE orders AS SELECT value AS id, hex(value % 997) AS customer FROM generate_series(1, 20000);
	SELECT sum((SELECT count(DISTINCT customer) FROM orders WHERE id > round.value)) FROM generate_series(1, 600) AS round"
