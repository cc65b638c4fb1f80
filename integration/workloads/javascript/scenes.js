// Ways in which JavaScript code is called.
"use strict";
const { Worker, isMainThread } = require("node:worker_threads");
const { play, probe } = require("./oracle.js");

class Ledger {
  constructor() {
    this.total = probe();
  }

  rank() {
    try {
      throw this;
    } catch {
      return größe() + 1;
    }
  }
}

const größe = () => 𠮷() + 1;
const 𠮷 = () => probe() + 1;
const descend = (depth) => (depth === 0 ? probe() : descend(depth - 1) + 1);

function first() {
  return second() + 1;
}

function second() {
  return third() + 1;
}

function third() {
  return probe() + 1;
}

function* pages() {
  yield probe();
}

const shop = {};
shop.price = function () {
  return [2, 1].sort((a, b) => probe() + a - b).map(() => probe());
};

function callback() {
  return probe();
}

function main() {
  const { relay } = require(process.argv[2]);
  play(700, () => first());
  play(400, () => new Ledger().rank());
  play(400, () => shop.price());
  play(300, () => [...pages()]);
  play(300, () => descend(300));
  play(400, () => relay(callback));
  new Worker(__filename);
}

setImmediate(isMainThread ? main : () => play(300, () => second()));
