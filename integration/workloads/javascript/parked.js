// Keeps each of its threads under a stack of its own for ever.
"use strict";
const { writeSync } = require("node:fs");
const { Worker, isMainThread } = require("node:worker_threads");
const { play, probe } = require("./oracle.js");

const FOR_EVER = 1e9;
const größe = () => probe() + 1;
const descend = (depth) => (depth === 0 ? größe() : descend(depth - 1) + 1);

const shop = {};
shop.price = function () {
  return [2, 1].sort((a, b) => probe() + a - b);
};

function main() {
  writeSync(1, "stacks\t2\n");
  new Worker(__filename).on("online", () => setImmediate(() => play(FOR_EVER, () => shop.price())));
}

setImmediate(isMainThread ? main : () => play(FOR_EVER, () => descend(2)));
