export type Deferred<T> = PromiseWithResolvers<T>;

/** Like `Promise.withResolvers`, but never reports an unhandled rejection. */
export function createDeferred<T = void>(): Deferred<T> {
  const resolvers = Promise.withResolvers<T>();
  resolvers.promise.catch(() => {});
  return resolvers;
}
