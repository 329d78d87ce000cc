// Generates rows with the columns and distributions of orders.csv. Each row is a pure function of its index.
const STATUSES = ['paid', 'paid', 'paid', 'shipped', 'shipped', 'refunded', 'cancelled'];
const DAYS = Array.from({ length: 365 }, (_, day) => new Date(Date.UTC(2026, 0, 1 + day)).toISOString().slice(0, 10));

function hashToFraction(index, field) {
  let z = Math.imul(8 * index + field + 1, 0x9e3779b9);
  z = Math.imul(z ^ (z >>> 16), 0x21f0aaad);
  z = Math.imul(z ^ (z >>> 15), 0x735a2d97);
  return ((z ^ (z >>> 15)) >>> 0) / 2 ** 32;
}

export const createOrder = (index) => ({
  order_id: index,
  customer_id: Math.floor(hashToFraction(index, 0) * 500_000),
  sku: `sku-${Math.floor(50_000 ** hashToFraction(index, 1)) - 1}`,
  quantity: 1 + Math.floor(hashToFraction(index, 2) * 9),
  cents: 99 + Math.floor(hashToFraction(index, 3) * 50_000),
  status: STATUSES[Math.floor(hashToFraction(index, 4) * STATUSES.length)],
  day: DAYS[Math.floor(hashToFraction(index, 5) * DAYS.length)],
});

export const createOrders = (count) => Array.from({ length: count }, (_, index) => createOrder(index));
