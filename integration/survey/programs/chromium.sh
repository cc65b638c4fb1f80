# Chromium
# executables: chromium
chromium --headless --no-sandbox --disable-gpu --disable-background-networking --user-data-dir=data \
	--remote-debugging-port=0 "file://$APPS/restless.html" &
sleep 8
kill $!
wait $! || true
