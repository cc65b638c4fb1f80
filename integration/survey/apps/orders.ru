require "json"
require "sinatra/base"

run(Sinatra.new { get("/orders/:id") { JSON.generate(id: params[:id], items: Array.new(50) { |n| "book #{n}" }) } })
