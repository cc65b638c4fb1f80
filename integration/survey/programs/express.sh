# Express
# executables: node
NODE_PATH=$RIG/survey-npm/node_modules "$RIG/nodejs-24/bin/node" -e '
const app = require("express")();
app.get("/orders/:id", (request, response) => response.json({ id: request.params.id, items: Array(50).fill("book") }));
app.listen(process.argv[1], "127.0.0.1");' "$PORT" &
load "http://127.0.0.1:$PORT/orders/7"
