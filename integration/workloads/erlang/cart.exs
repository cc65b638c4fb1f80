# Elixir's names, under stacks that it prints itself.
defmodule Shop.Cart do
  def total(items), do: Enum.sum(Enum.map(items, fn item -> price(item) + 1 end))

  def price(item) do
    :oracle.spin(&:oracle.count/0)
    item
  end

  def empty?(items), do: Enum.sum(for item <- items, do: price(item)) == 0

  def unquote(:"has a name with spaces")(), do: price(1) + 1
end

:oracle.hold()
Shop.Cart.total([1])
Shop.Cart.empty?([1])
apply(Shop.Cart, :"has a name with spaces", [])
Task.await(Task.async(fn -> Shop.Cart.total([1]) + 1 end), :infinity)
