import { expect, test } from 'vitest';
import { parseServerUrls } from '../../../src/base/server-address.ts';

test.each([
  ['http://127.0.0.1:1,secret', 'Address 2 in the server option is not a valid URL.'],
  ['user:secret@127.0.0.1:1', 'Address 1 in the server option has an unsupported scheme.'],
  ['http://user:secret@127.0.0.1:1', 'Address 1 in the server option (http://127.0.0.1:1) contains credentials.'],
])('the error for %s has the index and the cause, but no password', (urlList, message) => {
  expect(() => parseServerUrls(urlList)).toThrow(expect.objectContaining({ code: 'BAD_USAGE', message }));
});
