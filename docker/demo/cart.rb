# Prices a cart. The hot spot: Shop::Cart#best_discount tries every coupon on every item.
require "socket"

module Shop
  Coupon = Struct.new(:minimum, :percent)
  COUPONS = Array.new(2000) { Coupon.new(rand(10_000), rand(30)) }

  class Cart
    def initialize
      @prices = Array.new(100) { rand(10_000) }
    end

    def total
      @prices.sum { |price| price * (100 - best_discount(price)) / 100 }
    end

    def best_discount(price)
      COUPONS.select { |coupon| coupon.minimum <= price }.map(&:percent).max || 0
    end
  end
end

server = TCPServer.new("0.0.0.0", 8080)
loop do
  client = server.accept
  client.gets("\r\n\r\n", 8192)
  client.write("HTTP/1.0 200 OK\r\n\r\n#{Shop::Cart.new.total}\n")
rescue SystemCallError => error
  warn error.message
ensure
  client&.close
end
