# Makes the secrets and the certificates, once.
set -eu
cd /etc/meshmq
[ ! -e done ] || exit 0
umask 077
for name in admin-password link-secret eu-secret us-secret ap-secret; do
    python -c 'import secrets; print(secrets.token_hex(24), end="")' >"$name"
done
for node in eu1 eu2 eu3 us1 ap1; do
    meshmq certs node "$node" "$node.region" --folder . --days 3650 --replace
done
touch done
rm ca.key
