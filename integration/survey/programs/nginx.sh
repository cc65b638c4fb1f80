# nginx, with TLS
# executables: nginx
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem 2>/dev/null
head -c 200k /dev/urandom >page
cat >nginx.conf <<END
daemon off; user root; pid nginx.pid; events {}
http {
	access_log off; keepalive_requests 20;
	client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
	server { listen 127.0.0.1:$PORT ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem; root .; }
}
END
from_debian usr/sbin/nginx -p "$PWD" -e stderr -c nginx.conf &
load "https://127.0.0.1:$PORT/page"
