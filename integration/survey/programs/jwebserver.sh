# The JDK's web server
# executables: jwebserver
touch order-{1..40}
"$RIG/openjdk-21/bin/jwebserver" -J-XX:-UsePerfData -J-Dsun.net.httpserver.nodelay=true --output none --port "$PORT" &
load "http://127.0.0.1:$PORT/"
