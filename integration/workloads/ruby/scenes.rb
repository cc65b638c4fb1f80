# The ways in which Ruby code comes to run.

require_relative "oracle"

module Shop
  module Pricing
    def discount
      probe
    end
  end

  class Cart
    include Pricing
    @first_variable = "Decoy"

    def initialize
      probe
    end

    def total
      [1].each { [2].each_with_index { probe } }
    end

    def self.render
      "a".sub(/a/) { probe.to_s }
    end

    def größe
      probe
    end

    def recover
      raise ArgumentError
    rescue ArgumentError
      probe
    end

    define_method(:made) { probe }
    alias sum discount
    probe
  end
end

def descend(depth)
  depth.zero? ? probe : descend(depth - 1)
end

def alternate(depth)
  depth.zero? ? probe : [depth].each { alternate(depth - 1) }
end

cart = Shop::Cart.new
cart.total
Shop::Cart.render
cart.discount
cart.sum
cart.größe
cart.recover
cart.made
Class.new { def anonymous; probe; end }.new.anonymous
1.times { probe }
descend(600)
alternate(200)
eval("def far\n#{"x = 1\n" * 3000}probe\nend\nfar", nil, "/généré/far.rb", 70_000)
Fiber.new { cart.discount }.resume
Enumerator.new { |out| out << probe }.next

sleepers = Array.new(3) { Thread.new { sleep } }
Thread.new { cart.größe }.join
sleepers.each(&:kill)

# The first thread compresses without the VM's lock, while the second holds it.
unless $LOAD_PATH.empty?
  require "zlib"
  data = Random.new(1).bytes(1 << 20)
  [Thread.new { probe(300) { Zlib.deflate(data) } }, Thread.new { probe(300) }].each(&:join)
end

if defined?(Ractor)
  Warning[:experimental] = false
  ractors = [Ractor.new { descend(1) }, Ractor.new { descend(2) }]
  ractors.each { |ractor| ractor.respond_to?(:value) ? ractor.value : ractor.take }
end

def allocate
  Array.new(20_000) { |index| "item #{index}" }
end
probe(800) { allocate }
