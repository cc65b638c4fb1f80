# HAProxy
# executables: haproxy
cat >haproxy.cfg <<END
defaults
	mode http
	timeout client 5s
	timeout server 5s
	timeout connect 5s
frontend shop
	bind 127.0.0.1:$PORT
	http-request set-header X-Order %[path,sha1,hex]
	default_backend orders
backend orders
	server own 127.0.0.1:8081
frontend answers
	bind 127.0.0.1:8081
	http-request return status 200 content-type text/plain string ok
END
from_debian usr/sbin/haproxy -db -f haproxy.cfg &
load "http://127.0.0.1:$PORT/orders"
