# Keeps each of its threads under a stack of its own for ever. Only the first one runs.

require_relative "oracle"

FOR_EVER = 10**9

def park
  probe(FOR_EVER) { sleep }
end

module Shop
  class Cart
    def total
      [1].each { [2].each_with_index { park } }
    end

    def self.größe
      raise ArgumentError
    rescue ArgumentError
      park
    end
  end
end

def descend(depth)
  depth.zero? ? probe(FOR_EVER) : descend(depth - 1)
end

$stdout.syswrite("stacks\t3\n")
Thread.new { Shop::Cart.new.total }
Thread.new { Shop::Cart.größe }
descend(2)
