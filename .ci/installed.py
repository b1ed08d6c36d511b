"""Checks that the installed warmlm serves the real model: on our `kernels`, or on `stock` MLX."""

import sys

from support.servers import REAL_MODEL, as_process, user

import warmlm

assert "site-packages" in warmlm.__file__, warmlm.__file__
with as_process(REAL_MODEL, "--cache-disk", "0") as client:
    kernels = client.get("/health")["kernels"]
    assert (kernels == "stock") == (sys.argv[1] == "stock") == ("running on stock MLX" in client.log()), client.log()
    reply = client.openai.chat.completions.create(model="any", messages=[user("Hello")], max_tokens=2, temperature=0)
    assert reply.choices[0].message.content
    assert b"<title>warmlm" in client.send("GET", "/", headers={"Accept": "text/html"}).data
    print(f"the installed package serves on {kernels}")
