// An ASP.NET Core service that answers with JSON.
using System.Linq;
using System.Threading.Tasks;
using Microsoft.AspNetCore.Builder;
using Microsoft.Extensions.Logging;

var builder = WebApplication.CreateBuilder(args);
builder.Logging.ClearProviders();
var app = builder.Build();
app.MapGet("/orders/{id}", Shop.Orders.Find);
app.Run();

namespace Shop
{
    record Order(int Id, string[] Items);

    static class Orders
    {
        public static async Task<Order> Find(int id)
        {
            await Task.Yield();
            return new Order(id, [.. Enumerable.Range(0, 50).Select(number => $"book {number * id % 17}").Order()]);
        }
    }
}
