/** Identifiers that the manual's code fragments may use without declaring them. */
import { from } from 'millrace';

export interface Trip {
  city: string;
  riders: number;
}

const order = { id: 1, account: 'a', day: '2026-03-01', country: 'DE', cents: 1200 };
type Order = typeof order;

export const orders = from([order]);

export const chargeOrder = async ({ id }: Order, _idempotencyKey: string, _signal: AbortSignal) => ({ charged: id });

export const warehouse = {
  fetchOrders: async (day: string, _signal: AbortSignal) => [{ ...order, day }],
  async begin() {
    const inserted: Order[] = [];
    return {
      insert: async (records: readonly Order[]) => void inserted.push(...records),
      commit: async () => console.log(`committed ${inserted.length}`),
      rollback: async () => console.log('rolled back'),
    };
  },
};

export const input = 'orders.csv';
export const output = 'out.ndjson';
export const columns = { customer_id: 'number', cents: 'number' } as const;
type Row = Record<keyof typeof columns, number>;
export const isPaid = (row: Row) => row.cents > 0;
export const getCustomerId = (row: Row) => row.customer_id;
export const getCents = (row: Row) => row.cents;
