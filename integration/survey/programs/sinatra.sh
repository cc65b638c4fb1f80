# Sinatra, under Puma
# executables: ruby3.1
GEM_PATH=$DEBIAN/usr/share/rubygems-integration/all: RUBYLIB=$DEBIAN/usr/lib/ruby/vendor_ruby \
	puma --environment production --bind "tcp://127.0.0.1:$PORT" "$APPS/orders.ru" &
load "http://127.0.0.1:$PORT/orders/7"
