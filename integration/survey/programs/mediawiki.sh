# MediaWiki, under PHP-FPM
# executables: php-fpm8.2
WIKI=$RIG/mediawiki/usr/share/mediawiki
export MW_CONFIG_FILE=$PWD/LocalSettings.php PHP_INI_SCAN_DIR=
{
	echo "zend_extension = opcache"
	for name in ctype dom fileinfo iconv intl mbstring pdo pdo_sqlite tokenizer xml; do
		echo "extension = $RIG/mediawiki/usr/lib/php/20220829/$name.so"
	done
	echo "${PHP_SETTING:-}"
} >php.ini
export LD_LIBRARY_PATH=$RIG/mediawiki/usr/lib/x86_64-linux-gnu
php() { "$RIG/php-8.2/bin/php" -c php.ini "$WIKI/maintenance/$1.php" "${@:2}" >/dev/null; }
php install --confpath . --dbtype sqlite --dbpath "$PWD" --server "http://127.0.0.1:$PORT" --scriptpath "" \
	--skins Vector --pass only-for-this-survey Shop admin
# Each request parses the page.
# shellcheck disable=SC2016
echo '$wgParserCacheType = CACHE_NONE; $wgJobRunRate = 0;' >>LocalSettings.php
for order in {1..40}; do
	printf "== Order %d ==\n'''[[Customer %d]]''' paid ''{{formatnum:%d}}''.\n{|\n| item || <b>price</b>\n|}\n" "$order"{,,}
done | php edit Orders

cat >fpm.conf <<END
error_log = /dev/stderr
log_level = error
[wiki]
listen = 127.0.0.1:9000
pm = static
pm.max_children = 4
clear_env = no
END
cat >nginx.conf <<END
daemon off; user root; pid nginx.pid; events {}
http {
	access_log off;
	client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
	server {
		listen 127.0.0.1:$PORT;
		fastcgi_param SCRIPT_FILENAME $WIKI/index.php; fastcgi_param SCRIPT_NAME /index.php;
		fastcgi_param REQUEST_METHOD GET; fastcgi_param REQUEST_URI \$request_uri; fastcgi_param QUERY_STRING \$args;
		fastcgi_param SERVER_PROTOCOL HTTP/1.1; fastcgi_param REMOTE_ADDR 127.0.0.1;
		location / { fastcgi_pass 127.0.0.1:9000; }
	}
}
END
"$RIG/php-8.2/bin/php-fpm" -c php.ini -y fpm.conf --nodaemonize --allow-to-run-as-root &
PORT=9000 wait_for is_listening
from_debian usr/sbin/nginx -p "$PWD" -e stderr -c nginx.conf &
load "http://127.0.0.1:$PORT/index.php?title=Orders" --duration 10 --timeout 10
