# MariaDB
# executables: mariadbd
mkdir -p data/shop
from_debian usr/sbin/mariadbd --no-defaults --user=root --datadir="$PWD/data" --socket="$PWD/socket" --skip-networking \
	--skip-grant-tables --innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=16M &
ask() (from_debian usr/bin/mariadb --no-defaults --socket="$PWD/socket" shop -e "$1")
wait_for ask "SELECT 1"
ask "CREATE TABLE orders (id INT PRIMARY KEY, customer VARCHAR(40), price INT, KEY (customer));
	INSERT INTO orders SELECT seq, md5(seq % 997), seq % 101 FROM seq_1_to_100000"
for price in {1..30}; do
	ask "SELECT customer, sum(price) FROM orders WHERE price > $price GROUP BY 1 ORDER BY 2; UPDATE orders SET price = price + 1 WHERE id % 50 = 0"
done
kill $!
wait
