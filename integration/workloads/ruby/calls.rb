# Calls `counted` in a C library 10,000 times, as calls.c does.

require "fiddle"

COUNTED = Fiddle::Function.new(Fiddle.dlopen("./libcalls.so")["counted"], [], Fiddle::TYPE_VOID)

def often
  COUNTED.call
end

def seldom
  COUNTED.call
end

10_000.times { |call| call % 5 < 3 ? often : seldom }
