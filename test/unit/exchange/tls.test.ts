import { expect, onTestFinished, test } from 'vitest';
import { openEndpoint } from '../../../src/exchange/endpoint.ts';
import { createHttpTransport } from '../../../src/exchange/transport.ts';

test('an endpoint with an address accepts only TLS connections that authenticate with the token', async () => {
  const released: number[] = [];
  const endpoint = await openEndpoint('token', () => ({ release: (consumer) => released.push(consumer) }), '127.0.0.1');
  onTestFinished(() => endpoint.close());
  const sendRelease = (token: string, origin: string) => {
    const { transport, close } = createHttpTransport(token, 5000);
    return transport({ method: 'DELETE', origin, path: '/v1/exchange/sink/4' }, () => {}).finally(close);
  };
  expect(endpoint.origin).toMatch(/^https:/);
  await expect(sendRelease('other', endpoint.origin)).rejects.toThrow(/SSL|TLS|reset|closed/i);
  await expect(sendRelease('token', endpoint.origin.replace('https', 'http'))).rejects.toMatchObject({
    code: 'UND_ERR_SOCKET',
    message: 'other side closed',
  });
  expect(released).toEqual([]);
  await sendRelease('token', endpoint.origin);
  expect(released).toEqual([4]);
});
