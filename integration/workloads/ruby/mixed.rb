# Ruby calls C, which calls Ruby, which is in the kernel most of the time.

require_relative "oracle"
require "./relay.so"

class Callback
  def call
    Random.urandom(1 << 18)
  end
end

probe(1000) { Relay.call(Callback.new) }
