// Parses, groups and ranks orders for so many milliseconds, as a service would, with Node's libraries.
"use strict";
const { readSync, writeSync } = require("node:fs");
const { inspect } = require("node:util");

function receive(round) {
  const order = (_, number) => `order ${number} of c${((number * 31 + round) % 211).toString(16)} costs ${number % 97}`;
  return JSON.stringify(Array.from({ length: 2000 }, order));
}

function rank(body) {
  const totals = new Map();
  for (const line of JSON.parse(body)) {
    const [, , customer, price] = /order (\d+) of (\w+) costs (\d+)/.exec(line);
    totals.set(customer, (totals.get(customer) ?? 0) + Number(price));
  }
  return inspect([...totals].sort((a, b) => a[1] - b[1]));
}

function meetTest(word) {
  writeSync(1, `${word}\n`);
  readSync(0, Buffer.alloc(1));
}

function serve(round, end) {
  rank(receive(round));
  if (Date.now() < end) setImmediate(serve, round + 1, end);
  else meetTest("done");
}

meetTest("ready");
serve(0, Date.now() + Number(process.argv[2]));
